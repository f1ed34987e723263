"""The options that several commands share, and the functions that read and check them."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cotenant.common.errors import InputError
from cotenant.common.files import write_whole
from cotenant.common.input_files import read_limited
from cotenant.common.text import printable
from cotenant.common.validation import canonical
from cotenant.common.yaml_input import parse_mapping, parse_yaml, within_limits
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
