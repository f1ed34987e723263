"""Lets an option take a list: `--size 8 16`, `--size 8,16` and `--size 8 --size 16` are the same.

Register with `app.command(cls=ListCommand)`, and type such options as lists.

The options that name a user's own cluster, saved or live.

Gives a simulator the modes' measured behaviour.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from cotenant.cli.options import warn
from cotenant.common.errors import InputError
from cotenant.config.fields import may_be_one_number
from cotenant.reporting.formats import print_note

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


if TYPE_CHECKING:
    from cotenant.common.tables.table import InputFile

ClusterOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--cluster",
        metavar="FILE...",
        help="What `kubectl get nodes,pods -A -o json` printed, in one file or several.",
    ),
]
SiteOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Read the whole live cluster of this site.")
]


def own_cluster(
    files: Sequence[Path] | None, site: str | None, kubeconfig: Path | None
) -> "InputFile | None":
    """Reduced to the fields that are read. None if no option names one."""
    from cotenant.common.tables.table import InputFile
    from cotenant.planning.stranded.files import joined

    if files and (site is not None or kubeconfig):
        raise InputError("--cluster is a saved cluster, and --site or --kubeconfig a live one")
    if files:
        return joined([InputFile.read(path) for path in files])
    return _live(site, kubeconfig) if site is not None or kubeconfig else None


def _live(name: str | None, kubeconfig: Path | None) -> "InputFile":
    from cotenant.config.site import Site
    from cotenant.planning.stranded.live import take_snapshot
    from cotenant.stack.clusters import cluster_at, cluster_of
    from cotenant.stack.connections import catalogue_with_connections

    if name is None:
        assert kubeconfig
        return take_snapshot(cluster_at(kubeconfig), f"the cluster of {kubeconfig.name}")
    site = catalogue_with_connections().get(Site, name)
    return take_snapshot(cluster_of(site, kubeconfig), f"the cluster of the site {site.name}")


if TYPE_CHECKING:
    from cotenant.planning.behaviour import Behaviour

ModeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--mode",
        help="Share as this mode was measured to; ideal is sharing at no cost. Takes a list.",
    ),
]
StudyOption = Annotated[
    str | None,
    typer.Option(metavar="ID", help="The study that measured the modes. By default the latest."),
]


def measured_behaviours(modes: Sequence[str], study: str | None) -> "dict[str, Behaviour]":
    """By each name as given, less `ideal`. Only a mode that is named starts the warehouse."""
    from cotenant.config.identity import IDEAL_MODE

    if not (named := [mode for mode in modes if mode != IDEAL_MODE]):
        if study:
            raise InputError("--study needs a --mode, whose behaviour it has measured")
        return {}
    from cotenant.cli.warehouse_access import find_or_import, warehouse_url
    from cotenant.planning.behaviour import notes
    from cotenant.planning.store.measurements import read_behaviours
    from cotenant.warehouse.reading import connect

    url = warehouse_url()
    if study:
        find_or_import(url, study)
    with connect(url) as connection:
        behaviours = read_behaviours(connection, named, study)
    for note in dict.fromkeys(note for each in behaviours.values() for note in notes(each)):
        print_note(note, sys.stderr)
    return behaviours
