"""`probes`: the registry, and what the author of a probe needs. None of it needs a stack."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cotenant.cli.options import FormatOption, SetOption, read_params, warn
from cotenant.errors import InputError
from cotenant.plain_text import printable
from cotenant.report.formats import Format, print_json, print_note, print_rows, print_table

if TYPE_CHECKING:
    from cotenant.spec.probe_templates import Probe

_LISTED = ("name", "family", "shapes", "description", "link")


def probes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Describe this probe.")
    ] = None,
    family: Annotated[str | None, typer.Option(help="List only this family.")] = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="List only those that mention all of these.")
    ] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Run NAME on this machine, in no pod, and print its log.")
    ] = False,
    assignments: SetOption = None,
    read: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Print the figures in a saved log.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --read: write its plots as HTML.")
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """List, search and describe the probes of a node; try one, or read its log."""
    from cotenant.spec.catalogue import Catalogue
    from cotenant.spec.probe_templates import Probe

    if sum(map(bool, (run, read, family or search))) > 1 or (name and (family or search)):
        raise InputError("choose one of: a search, describing NAME, --run and --read")
    if (assignments and not run) or (out and not read) or (run and not name):
        raise InputError("--set goes with NAME --run, and --out with --read")
    catalogue = Catalogue()
    if run or read:
        from cotenant.cli.probe_trials import read_log, run_here

        if read:
            return read_log(catalogue, name, read, out, form)
        if form is not Format.TABLE:
            warn("--format has no effect on a log; --read gives its figures")
        return run_here(catalogue.get(Probe, name), read_params(None, assignments))
    if name:
        return _describe(catalogue.get(Probe, name), form)
    return _list(_matching(catalogue.readable(Probe), family, search), form)


def _matching(found: list["Probe"], family: str | None, search: str | None) -> list["Probe"]:
    from cotenant.spec.validation import canonical, match_name

    if family:
        family = match_name("family", family, {probe.family for probe in found})
        found = [probe for probe in found if probe.family == family]

    def text(probe: "Probe") -> str:
        options = (f"{name} {option.description}" for name, option in probe.options.items())
        own = (probe.name, probe.family, probe.description, *probe.shapes, *probe.value_units)
        return canonical(" ".join([*own, *options]))

    words = canonical(search or "").split()
    return [probe for probe in found if all(word in text(probe) for word in words)]


def _list(found: list["Probe"], form: Format) -> None:
    if form is Format.JSON:
        return print_json([_as_data(probe) for probe in found])
    if not found:
        print("No probe matches.", file=sys.stderr)
    rows = [_as_data(probe) | {"shapes": ", ".join(probe.shapes)} for probe in found]
    return print_rows(_LISTED, [[row[key] for key in _LISTED] for row in rows], form)


def _as_data(probe: "Probe") -> dict[str, object]:
    options = {
        name: option.model_dump(exclude_defaults=True) | {"accepts": option.accepts}
        for name, option in probe.options.items()
    }
    plain = {key: getattr(probe, key) for key in (*_LISTED, "needs", "image", "program")}
    return plain | {"options": options, "values": probe.value_units}


def _describe(probe: "Probe", form: Format) -> None:
    if form is Format.JSON:
        return print_json([_as_data(probe)])
    columns = ["option", "default", "accepts", "description"]
    rows = [
        [name, json.dumps(option.default).strip('"'), option.accepts, option.description]
        for name, option in probe.options.items()
    ]
    if form is Format.CSV:
        return print_rows(columns, rows, form)
    print_note(f"{probe.name}: {probe.description}", sys.stdout, "")
    print()
    needs = [*probe.needs, *["a site that allows any command"] * probe.runs_any_command]
    facts = {
        "family": probe.family,
        "link": probe.link,
        "shapes": ", ".join(probe.shapes),
        "needs": ", ".join(needs),
        "image": probe.image or f"on your own cluster, the site names one that has {probe.program}",
        "values": ", ".join(probe.value_units),
        "flags": ", ".join(probe.concerns),
    }
    for key, text in facts.items():
        if text:
            print_note(text, sys.stdout, f"{key:8}")
    if rows:
        print()
        print_table(columns, rows)
    return _print_examples(probe)


def _print_examples(probe: "Probe") -> None:
    import yaml

    from cotenant.paths import bundled_dir

    plain = [(name, each.default) for name, each in probe.options.items() if not each.command]
    first = dict(plain[:1])
    chosen = yaml.safe_dump({probe.name: first}, default_flow_style=True, width=1000).strip()
    examples = []
    if {"alone", "launcher"} & set(probe.shapes):
        own = ["--set", f"probe_options={chosen}"] if first else []
        examples.append(["run", "node_probe", "--set", f"probes={probe.name}", *own, "--wait"])
    if "beside" in probe.shapes:
        examples.append(["run", "bench_cpu_shared", "--set", f"probes={probe.name}", "--wait"])
    sample = bundled_dir() / "include" / "examples" / "probe-logs" / f"{probe.name}.log"
    if sample.exists():
        examples.append(["probes", "--read", str(sample)])
    print("\nFor example:")
    for words in examples:
        print(printable(f"  {os.environ.get('COTENANT_COMMAND', 'cotenant')} {shlex.join(words)}"))
