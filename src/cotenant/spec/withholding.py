"""Keeps templates' private values out of a plan, and so out of all that is made from it.

A mark takes each value's place and says where it is written. Only the call that sends a manifest
to the cluster puts the value back.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from cotenant.errors import CotenantError, InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.credentials import (
    ALWAYS_SECRET,
    SHORTEST_SECRET,
    is_secret_name,
    is_secret_variable,
    is_switch,
    secrets_after_flags,
)
from cotenant.spec.probe_templates import Probe
from cotenant.spec.site import Site, Telemetry
from cotenant.spec.templates import Engine, Template, Workload
from cotenant.spec.tenant_plan import Tenant

P = TypeVar("P", bound=BaseModel)

MARK_START = "<withheld:"
KINDS: dict[str, type[Template]] = {
    kind.__name__.lower(): kind for kind in (Site, Workload, Engine, Probe)
}
MARK = re.compile(rf"{MARK_START}(?P<kind>{'|'.join(KINDS)})/(?P<name>[\w.-]+)/[^\s<>]+>")
# Where a template's value may stand: in the template itself, or filled into a tenant.
_HOLDERS = ("env", "args", "launcher", "command", "container", "pod", "objects", "dcgm_url")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]+(?=@)|(?<=\?).+")


def withheld(plan: P) -> P:
    """Without its credentials, nor the other variables of its site, which may be such as well."""
    if MARK_START in plan.model_dump_json():
        raise InputError(
            f"a param or a template holds {MARK_START!r}, which only stands for a private value"
        )
    marks = {value: mark for each in _models(plan) for mark, value in credentials(each).items()}

    def without_values(model: BaseModel) -> dict[str, Any]:
        if isinstance(model, Site):
            own = {value: mark for mark, value in private_values(model).items()}
            return {"env": {name: own.get(value, value) for name, value in model.env.items()}}
        if not isinstance(model, Template | Tenant | Telemetry):
            return {}
        holders = {name: part for name, part in model if name in _HOLDERS}
        return dict(each_text(holders, lambda _, text: _replaced(text, marks)))

    changed: P = _each_model(plan, without_values)
    return changed


def credentials(model: BaseModel) -> dict[str, str]:
    """By their marks, which stay the same when a token is renewed."""
    if not isinstance(model, Site | Workload | Engine | Probe):
        return {}
    found = {
        f"env/{quote(name, safe='')}": value
        for name, value in model.env.items()
        if is_secret_variable(name, value) or ALWAYS_SECRET.search(value)
    }
    words = model.args if isinstance(model, Workload | Engine) else []
    in_words = dict.fromkeys([*secrets_after_flags(words), *filter(ALWAYS_SECRET.search, words)])
    found |= {f"args/{number}": value for number, value in enumerate(in_words, start=1)}
    if isinstance(model, Site):
        in_url = _LOGIN_OR_QUERY.findall(model.telemetry.dcgm_url or "")
        found |= {f"dcgm_url/{number}": value for number, value in enumerate(in_url, start=1)}
    has_expressions = isinstance(model, Engine | Probe)
    return {
        _mark(model, place): value
        for place, value in found.items()
        if not is_switch(value) and not (has_expressions and "{{" in value)
    }


def credentials_behind(marks: Iterable[re.Match[str]], catalogue: Catalogue) -> dict[str, str]:
    """Of the marks' templates, as far as those can still be read."""
    found: dict[str, str] = {}
    for kind, name in {(mark["kind"], mark["name"]) for mark in marks}:
        with suppress(CotenantError):
            found |= credentials(catalogue.get(KINDS[kind], name))
    return found


def private_values(template: Template) -> dict[str, str]:
    """Its credentials, and a site's other variables by marks that tell when one has changed."""
    found = credentials(template)
    variables = template.env if isinstance(template, Site) else {}
    return found | {
        _mark(template, f"env/{quote(name, safe='')}#{_check_digits(value)}"): value
        for name, value in variables.items()
        if value not in found.values() and not is_switch(value) and not _is_small_number(value)
    }


def is_credential(mark: str) -> bool:
    """Tell a credential's mark from that of a site's other variables, which has check digits."""
    return "#" not in mark


def private_values_in(plan: BaseModel) -> dict[str, str]:
    """Return, by their marks, the values that `withheld` takes out of a plan."""
    templates = (each for each in _models(plan) if isinstance(each, Template))
    return {mark: value for each in templates for mark, value in private_values(each).items()}


def with_renewals(frozen: Mapping[str, str], written: Mapping[str, str]) -> dict[str, str]:
    """Return one template's frozen values, with the credentials that its file has renewed since.

    A token may expire during a long study. Any other value that is withheld may be a setting, and
    so stays as it was.
    """
    # A credential in `args` or in a URL is known only by its number among the others there.
    numbered = [{mark for mark in each if "/env/" not in mark} for each in (frozen, written)]

    def is_renewal(mark: str, old: str, new: str) -> bool:
        if old.isdecimal() or new.isdecimal():
            return False
        if "/env/" not in mark:
            return numbered[0] == numbered[1]
        is_named_secret = is_secret_name(mark.rpartition("/")[2].removesuffix(">"))
        return is_named_secret or ALWAYS_SECRET.sub("", old) == ALWAYS_SECRET.sub("", new)

    return {
        mark: written[mark] if mark in written and is_renewal(mark, old, written[mark]) else old
        for mark, old in frozen.items()
    }


def each_text(data: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """`change` gets each text with the key under which it stands."""
    if isinstance(data, dict):
        return {name: each_text(value, change, name) for name, value in data.items()}
    if isinstance(data, list):
        return [each_text(item, change, key) for item in data]
    return change(key, data) if isinstance(data, str) else data


def _mark(template: Template, place: str) -> str:
    return f"{MARK_START}{type(template).__name__.lower()}/{template.name}/{place}>"


def _is_small_number(value: str) -> bool:
    return value.isdecimal() and len(value) < SHORTEST_SECRET


def _check_digits(value: str) -> str:
    """Too few to find the value by."""
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:4]


def _replaced(text: str, marks: Mapping[str, str]) -> str:
    flag, equals, value = text.partition("=")
    if text in marks or (equals and value in marks):
        return marks.get(text) or f"{flag}={marks[value]}"
    long = sorted((each for each in marks if len(each) >= SHORTEST_SECRET), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, long)), lambda m: marks[m[0]], text) if long else text


def _models(data: object) -> Iterator[BaseModel]:
    if isinstance(data, BaseModel):
        yield data
        data = [part for _, part in data]
    if isinstance(data, list):
        yield from (model for item in data for model in _models(item))


def _each_model(data: Any, changes: Callable[[BaseModel], dict[str, Any]]) -> Any:
    if isinstance(data, BaseModel):
        parts = {name: _each_model(part, changes) for name, part in data}
        return data.model_copy(update=parts | changes(data))
    return [_each_model(item, changes) for item in data] if isinstance(data, list) else data
