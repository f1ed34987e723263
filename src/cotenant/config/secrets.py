"""Keeps templates' private values out of a plan, and so out of all that is made from it.

A mark takes each value's place and says where it is written. Only the call that sends a manifest
to the cluster puts the value back.

Knows a credential by its name, by the flag before it or by its shape.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from cotenant.common.errors import CotenantError, InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.config.site import Site, Telemetry
from cotenant.config.templates import Engine, FilledTemplate, Template, Workload

SECRET_WORDS = "token|secret|password|passwd|pass|pwd|credentials?|apikey|key|auth|cookie|dsn"
GPU_UUID = re.compile(r"(?:GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
ALWAYS_SECRET = re.compile(
    "|".join(
        [
            r"""(?<=://)[^\s/"'\\]+(?=@)""",
            r"\b(?:hf_|ghp_|gho_|github_pat_|nvapi-|glpat-|sk-)[\w-]{16,}",
            r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
            r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
            r"(?<=Bearer )[\w.+/=-]{8,}",
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?-----END [A-Z ]*PRIVATE KEY-----",
        ]
    )
)
SECRET_KEY = re.compile(r"(?i)([\w-]*[-_])?(api[-_]?key|password|authorization|access_token)")
# Also the ends of figures' names, such as joules_per_token.
DOUBTFUL_KEY = re.compile(r"(?i)([\w -]*[-_ ])?(token|cookie|client[-_ ]secret)|secret")
# A shorter one turns up by chance, so it is replaced only where it is a whole value.
SHORTEST_SECRET = 6

_SECRET_NAME = re.compile(rf"(?i)(^|[-_])({SECRET_WORDS})([-_]|$)|password|secret")
_SECRET_FLAG = re.compile(r"(?i)--?([\w-]+[-_])?(token|secret|password|api[-_]?key|key)")
_HEADER = re.compile(r"([\w-]+):\s*(.+)")
_SWITCHES = frozenset(
    {"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "enabled", "disabled"}
)
_SHORTEST_RANDOM_TEXT = 16
# From a letter to a digit, or from a small letter to a capital.
_CHANGES_IN_RANDOM_TEXT = 3


def is_switch(value: str) -> bool:
    return value.lower() in _SWITCHES


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name) or _looks_random(value)


def secrets_after_flags(words: Sequence[str]) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if _SECRET_FLAG.fullmatch(flag) and (equals or not following.startswith("--")):
            yield value if equals else following
        header = _HEADER.fullmatch(word) or _HEADER.fullmatch(f"{word}: {following}")
        if (
            header
            and (SECRET_KEY.fullmatch(header[1]) or DOUBTFUL_KEY.fullmatch(header[1]))
            and (header[0] == word or len(words) == 2)
        ):
            yield header[2]


def _looks_random(value: str) -> bool:
    """Letters and digits in one long word, which is no path, address, size or device."""
    is_word = re.fullmatch(r"[A-Za-z0-9][\w+/=.-]*", value) and not GPU_UUID.search(value)
    longest = max(re.findall(r"[A-Za-z0-9+]+", value), key=len, default="")
    changes = len(re.findall(r"[a-zA-Z]\d|[a-z][A-Z]", value))
    is_long = len(value) >= _SHORTEST_RANDOM_TEXT and len(longest) >= _SHORTEST_RANDOM_TEXT // 2
    return bool(is_word) and is_long and changes >= _CHANGES_IN_RANDOM_TEXT


P = TypeVar("P", bound=BaseModel)

MARK_START = "<withheld:"
KINDS: dict[str, type[Template]] = {
    kind.__name__.lower(): kind for kind in (Site, Workload, Engine, Probe)
}
MARK = re.compile(rf"{MARK_START}(?P<kind>{'|'.join(KINDS)})/(?P<name>[\w.-]+)/[^\s<>]+>")
# Where a template's value may stand: in the template itself, or filled into a tenant.
_HOLDERS = ("env", "args", "launcher", "command", "container", "pod", "objects", "dcgm_url")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]+(?=@)|(?<=\?).+")


def redacted(plan: P) -> P:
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
        if not isinstance(model, Template | FilledTemplate | Telemetry):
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
    """Return, by their marks, the values that `redacted` takes out of a plan."""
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
