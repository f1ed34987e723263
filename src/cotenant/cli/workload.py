"""The command `workload`, which makes a workload file from a user's own Deployment."""

import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from cotenant.cli.options import read_params
from cotenant.common.errors import InputError
from cotenant.common.files import write_whole
from cotenant.common.input_files import read_limited
from cotenant.common.tables.table import InputFile
from cotenant.common.text import printable
from cotenant.config.catalogue import Catalogue
from cotenant.config.new_files import new_template_file
from cotenant.config.templates import Workload
from cotenant.exchange.deployments.workload import workload_from
from cotenant.planning.stranded.files import MAX_YAML_BYTES
from cotenant.stack.progress import say


def workload(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="From `helm template` or `kubectl get -o yaml`; - is the input."
        ),
    ],
    name: Annotated[
        str | None, typer.Option(help="Which Deployment, StatefulSet, Job or Pod of the file.")
    ] = None,
    container: Annotated[str | None, typer.Option(help="Which of its containers.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of the workload. Repeatable."),
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also save it, as the workload of this name.")
    ] = None,
) -> None:
    """Print the workload file of your own Deployment, and say what was left out of it."""
    catalogue, given = Catalogue(), read_params(None, assignments)
    path = None if save is None else new_template_file(Workload, save, catalogue.names(Workload))
    content, notes = workload_from(catalogue, _read(file), name, container, given)
    text = yaml.safe_dump(content, sort_keys=False, width=100)
    print(text, end="")
    for note in notes:
        say(printable(note.text))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text, private=True)
        say(f"Saved as {path}. Use it with: --set model={save}")
    else:
        say("To keep it, add --save NAME, or put it in a templates folder as workloads/NAME.yaml")


def _read(file: Path) -> InputFile:
    if str(file) != "-":
        return InputFile(str(file), read_limited(file, MAX_YAML_BYTES))
    if len(content := sys.stdin.buffer.read(MAX_YAML_BYTES + 1)) > MAX_YAML_BYTES:
        raise InputError(f"the input is larger than the limit of {MAX_YAML_BYTES // 2**20} MiB")
    return InputFile("the input", content)
