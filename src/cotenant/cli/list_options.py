"""Options that take a list: `--size 8 16`, `--size 8,16` and `--size 8 --size 16` all agree."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from cotenant.cli.options import warn
from cotenant.common.errors import InputError
from cotenant.config.fields import may_be_one_number

_OPTION = re.compile(r"--|-[A-Za-z]")
# 0,25, but not the two states of a switch.
_DECIMAL_COMMA = re.compile(r"0,(?!1$)\d+")
# The metavar of a list of decimal numbers, in which 1,25 may be meant as 1.25.
DECIMALS = "NUMBERS"


class ListCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: param.metavar == DECIMALS
            for param in self.get_params(ctx)
            if isinstance(param, TyperOption) and param.multiple
            for name in param.opts
        }
        return super().parse_args(ctx, list(_repeated(args, options)))


def _repeated(words: list[str], options: Mapping[str, bool]) -> Iterator[str]:
    """`options` are those that take a list, each with whether that is of decimals."""
    name = ""
    for place, word in enumerate(words):
        values = [word]
        if _OPTION.match(word):
            name, *values = word.split("=", 1)
        if name not in options:
            yield word
            continue
        if not values and (place + 1 == len(words) or _OPTION.match(words[place + 1])):
            raise InputError(f"{name} needs a value")
        for value in values:
            yield from (f"{name}={part}" for part in _parts(value, name))
            if options[name] and (both := re.fullmatch(r"(\d+),(\d+)", value)):
                warn(f"{name} {value} is read as two values; for one, write {both[1]}.{both[2]}")


def _parts(value: str, name: str) -> list[str]:
    """A file's name may hold a comma, and so may a condition."""
    if re.search("[=<>]", value) or os.path.lexists(value):
        return [value]
    if may_be_one_number(value) or _DECIMAL_COMMA.fullmatch(value):
        raise InputError(
            f"{name} {value:.80} may be one number or several; write a decimal point, "
            "or a space between values"
        )
    return [part.strip() for part in value.split(",") if part.strip()] or [value]
