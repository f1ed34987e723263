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
# This matches a decimal comma, as in 0,25. It leaves out 0,1, the two states of a switch.
_DECIMAL_COMMA = re.compile(r"0,(?!1$)\d+")
# The metavar of a list of decimal numbers, in which 1,25 may be meant as 1.25.
DECIMALS = "NUMBERS"


class ListCommand(TyperCommand):
    """A command whose list options also take values separated by spaces or commas."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: param.metavar == DECIMALS
            for param in self.get_params(ctx)
            if isinstance(param, TyperOption) and param.multiple
            for name in param.opts
        }
        return super().parse_args(ctx, list(_expand_lists(args, options)))


def _expand_lists(words: list[str], options: Mapping[str, bool]) -> Iterator[str]:
    """Yield the command line with each list option repeated once for each of its values.

    `options` maps the name of each list option to whether it takes decimal numbers.
    """
    name = ""
    for position, word in enumerate(words):
        values = [word]
        if _OPTION.match(word):
            name, *values = word.split("=", 1)
        if name not in options:
            yield word
            continue
        if not values and (position + 1 == len(words) or _OPTION.match(words[position + 1])):
            raise InputError(f"{name} needs a value")
        for value in values:
            yield from (f"{name}={part}" for part in _split_value(value, name))
            if options[name] and (halves := re.fullmatch(r"(\d+),(\d+)", value)):
                warn(
                    f"{name} {value} is read as two values; for one, write {halves[1]}.{halves[2]}"
                )


def _split_value(value: str, name: str) -> list[str]:
    """Split a value at its commas, unless it is a file's name or a condition.

    A value that might be one number with a decimal comma is refused.
    """
    if re.search("[=<>]", value) or os.path.lexists(value):
        return [value]
    if may_be_one_number(value) or _DECIMAL_COMMA.fullmatch(value):
        raise InputError(
            f"{name} {value:.80} may be one number or several; write a decimal point, "
            "or a space between values"
        )
    return [part.strip() for part in value.split(",") if part.strip()] or [value]
