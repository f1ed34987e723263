"""Fills in the `{{ ... }}` expressions of a template.

A template is parsed as YAML first and filled in afterwards, value by value. What an expression
yields is never parsed again, so users' text cannot change a manifest's structure.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from cotenant.common.errors import InputError

_LONE_EXPRESSION = re.compile(r"\{\{((?:(?!\}\}).)*)\}\}", re.DOTALL)
_jinja = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)


def fill(template: Any, names: Mapping[str, object], source: str) -> Any:
    """Return a template with its expressions evaluated over `names`, in keys and values alike.

    A value that is one expression keeps that expression's type, and is dropped if that yields
    `none`. `source` names the template in errors.
    """
    if isinstance(template, dict):
        pairs = ((fill(k, names, source), fill(v, names, source)) for k, v in template.items())
        return {key: value for key, value in pairs if value is not None}
    if isinstance(template, list):
        values = (fill(item, names, source) for item in template)
        return [value for value in values if value is not None]
    if not isinstance(template, str) or "{{" not in template:
        return template
    try:
        return _evaluate(template, names)
    except (TemplateError, ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"{source}: cannot fill in {template!r}: {error}") from None


def merge(base: dict[str, Any], *patches: Mapping[str, Any]) -> dict[str, Any]:
    """Apply patches to a copy of `base`: mappings merge, lists grow, other values are replaced."""
    merged = dict(base)
    for key, value in (item for patch in patches for item in patch.items()):
        current = merged.get(key)
        if isinstance(current, dict) and isinstance(value, dict):
            merged[key] = merge(current, value)
        elif isinstance(current, list) and isinstance(value, list):
            merged[key] = current + value
        else:
            merged[key] = value
    return merged


def _evaluate(template: str, names: Mapping[str, object]) -> Any:
    value = _compiled(template)(names)
    json.dumps(value, default=_refuse)
    return value


@lru_cache(maxsize=1024)
def _compiled(template: str) -> Callable[[Mapping[str, object]], Any]:
    if lone := _LONE_EXPRESSION.fullmatch(template.strip()):
        return _jinja.compile_expression(lone[1], undefined_to_none=False)
    return _jinja.from_string(template).render


def _refuse(value: object) -> NoReturn:
    # For an undefined name, `str` raises the error that names it.
    raise TypeError(f"{str(value)[:80]} is not a number, text, list or mapping")
