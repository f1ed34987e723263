"""Validators that read params as people type them."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import AfterValidator, BeforeValidator

from cotenant.common.errors import InputError
from cotenant.common.validation import canonical, match_name
from cotenant.config.identity import IDEAL_MODE


def _refuse_boolean_as_int(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, got {value}")
    return value


def may_be_one_number(text: str) -> bool:
    """Tell whether a comma in the text could be a thousands separator or a decimal mark."""
    return bool(re.search(r"\d,(\d{3}(?![\d.])|0\d)", text))


def as_list(value: object) -> object:
    """Return a list for input such as `4` or `2, 4`. Any other value is left to pydantic."""
    if isinstance(value, str):
        if may_be_one_number(value):
            raise ValueError(
                f"{value!r:.80} may be one number or several; put a space after a list's commas"
            )
        return [part for part in re.split(r"[,;\s]+", value) if part]
    return [value] if isinstance(value, int | float) else value


def as_names(kind: str, valid: Sequence[str], value: object) -> object:
    """Return the valid names that input such as `oom, trap`, `all` or `none` stands for."""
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
    """Return the list, or raise `ValueError` if a value is in it twice."""
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{value} is listed twice")
    return values


# This refuses true and false, which pydantic would read as 1 and 0.
WHOLE = BeforeValidator(_refuse_boolean_as_int)
# This accepts the simulators' pseudo-mode `ideal` in any letter case.
MODE_OR_IDEAL = AfterValidator(lambda name: IDEAL_MODE if canonical(name) == IDEAL_MODE else name)
# These make a field a list that can be typed as text, and has no value twice.
LISTED = (BeforeValidator(as_list), AfterValidator(each_once))
