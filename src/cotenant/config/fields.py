"""Validators that read params as people type them."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import AfterValidator, BeforeValidator

from cotenant.common.errors import InputError
from cotenant.common.validation import canonical, match_name
from cotenant.config.identity import IDEAL_MODE


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, got {value}")
    return value


def may_be_one_number(text: str) -> bool:
    return bool(re.search(r"\d,(\d{3}(?![\d.])|0\d)", text))


def as_list(value: object) -> object:
    """Accepts `4` and `2, 4` where a list is meant."""
    if isinstance(value, str):
        if may_be_one_number(value):
            raise ValueError(
                f"{value!r:.80} may be one number or several; put a space after a list's commas"
            )
        return [part for part in re.split(r"[,;\s]+", value) if part]
    return [value] if isinstance(value, int | float) else value


def as_names(kind: str, valid: Sequence[str], value: object) -> object:
    """Accepts `oom, trap`, `all` and `none` too."""
    listed = [] if value is None else as_list(value)
    if not isinstance(listed, list) or len(listed) > 100:
        return listed
    words = [canonical(each) for each in listed]
    if words in (["all"], ["none"]):
        return list(valid) if words == ["all"] else []
    try:
        return [match_name(kind, each, valid) for each in listed]
    except InputError as error:
        raise ValueError(str(error)) from None


def each_once(values: list[Any]) -> list[Any]:
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{value} is listed twice")
    return values


WHOLE = BeforeValidator(_refuse_boolean)
# In a simulation: `Ideal` is `ideal`.
MODE_OR_IDEAL = AfterValidator(lambda name: IDEAL_MODE if canonical(name) == IDEAL_MODE else name)
LISTED = (BeforeValidator(as_list), AfterValidator(each_once))
