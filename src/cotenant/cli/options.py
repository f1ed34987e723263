"""The options that several commands share, and the functions that read and check them.

In a `ListCommand`, `--size 8 16`, `--size 8,16` and `--size 8 --size 16` mean the same.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from cotenant.common.errors import InputError
from cotenant.common.files import write_whole
from cotenant.common.input_files import parse_mapping, parse_yaml, read_limited, within_limits
from cotenant.common.text import printable
from cotenant.common.validation import canonical
from cotenant.config.fields import may_be_one_number
from cotenant.reporting.formats import Format
from cotenant.stack.progress import say

FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A param; the value is read as YAML. Repeatable."
    ),
]
ConfOption = Annotated[
    Path | None, typer.Option("--conf", metavar="FILE", help="A YAML or JSON file of params.")
]
KubeconfigOption = Annotated[
    Path | None,
    typer.Option("--kubeconfig", metavar="FILE", help="Your cluster, by its current context."),
]

_OPTION = re.compile(r"--|-[A-Za-z]")
# This matches a decimal comma, as in 0,25. It leaves out 0,1, the two states of a switch.
_DECIMAL_COMMA = re.compile(r"0,(?!1$)\d+")
# The metavar of a list of decimal numbers, in which 1,25 may be meant as 1.25.
DECIMALS = "NUMBERS"


def warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


def read_params(conf: Path | None, assignments: list[str] | None) -> dict[str, Any]:
    """Merge the params of `--conf` and `--set`. A later `--set` overrides all before it."""
    params = parse_mapping(read_limited(conf), str(conf)) if conf else {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set needs KEY=VALUE, such as tenants=2; got {assignment!r}")
        params = {
            name: earlier for name, earlier in params.items() if canonical(name) != canonical(key)
        }
        params[key] = parse_yaml(value, f"--set {key}")
    return within_limits(params, "the params")


def read_run_params(
    conf: Path | None,
    assignments: list[str] | None,
    default_model: str | None = None,
    is_fleet: bool = False,
) -> dict[str, Any]:
    """Merge a run's params as `read_params` does, and resolve the paths of files among them.

    `default_model` is the model of a listed service that names none. With `is_fleet`, the services
    are the demand on a whole fleet, and need not fit on one device.
    """
    from cotenant.cli.local_files import LocalFiles  # It loads the templates' schemas.

    typed = read_params(None, assignments)
    replaced = set(map(canonical, typed))
    kept = {k: v for k, v in read_params(conf, None).items() if canonical(k) not in replaced}
    files_in = partial(LocalFiles, warn=warn, default_model=default_model, is_fleet=is_fleet)
    from_conf = files_in(conf.parent if conf else Path()).resolve(kept)
    from_set = files_in(Path()).resolve(typed)
    return within_limits(from_conf | from_set, "the params")


def require_writable(option: str, out: Path) -> None:
    """Refuse a path for an HTML page if it cannot be written or names another kind of file."""
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise InputError(f"{option}: {out} is a folder, or lies in one that does not exist")
    if out.suffix.lower() not in (".html", ".htm") and out.is_file():
        raise InputError(f"{option}: {out} is not an HTML file, and would be overwritten")


def write_page(option: str, out: Path, page: str) -> None:
    """Write an HTML page to the path that `option` gave, and say where it is."""
    try:
        write_whole(out, page)
    except OSError as error:
        raise InputError(f"{option}: cannot write {out}: {error.strerror}") from None
    say(f"Wrote {out.absolute()}")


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
    """Split an option's value at its commas, unless it is a file's name or contains =, < or >.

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
