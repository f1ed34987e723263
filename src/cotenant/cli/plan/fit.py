"""The command `plan fit`, which says whether models fit in one GPU's memory."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cotenant.cli.local_files import LocalFiles
from cotenant.cli.options import ConfOption, FormatOption, SetOption, read_run_params, warn
from cotenant.common.errors import InputError
from cotenant.common.text import printable
from cotenant.common.validation import canonical
from cotenant.config.catalogue import Catalogue
from cotenant.config.service_files import SUFFIXES, given_rows, given_services
from cotenant.config.services import MAX_CONCURRENCY, MAX_SERVICES, Service
from cotenant.planning.fit import USUAL_CONCURRENCY, MemoryFit, ModelFit, Question, fit_models
from cotenant.reporting.formats import (
    Format,
    note_stream,
    print_json,
    print_note,
    print_records,
    print_table,
)

_BASIS = "Memory is estimated, in MiB. Speed and the engine's support for the card are not checked."
_HEADINGS = {
    "name": "model",
    "weights_mib": "weights",
    "kv_cache_mib": "KV cache",
    "working_mib": "working",
    "reserve_mib": "reserve",
    "needed_mib": "needs",
    "granted_mib": "gets",
    "share": "share",
    "mig_profile": "MIG",
    "context_tokens": "context",
    "concurrency": "requests",
    "max_concurrency": "room for",
}


def fit(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...", help="Hub ids, folders, workloads' names, or files of services."
        ),
    ] = None,
    *,
    card: Annotated[
        str, typer.Option("--card", metavar="CARD", help="Such as a100-80gb, or 'NVIDIA L4'.")
    ],
    mode: Annotated[
        str | None,
        typer.Option(help="The sharing mode. By default time_slicing, or exclusive for one model."),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_CONCURRENCY,
            help=f"Concurrent requests to each model. By default {USUAL_CONCURRENCY}.",
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            "--context",
            "--max-model-len",
            min=1,
            help="The tokens of a chat model's longest request, prompt and reply together.",
        ),
    ] = None,
    input_tokens: Annotated[
        int | None, typer.Option(help="In place of --context: a prompt's or a text's length.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(help="In place of --context: a reply's length.")
    ] = None,
    engine: Annotated[str | None, typer.Option(help="By default vllm.")] = None,
    kind: Annotated[
        str | None, typer.Option(help="The kind of the named models, if their files do not tell.")
    ] = None,
    conf: ConfOption = None,
    assignments: SetOption = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Say whether models fit on one GPU, with each one's share and flags. Needs no stack."""
    catalogue = Catalogue(reads_any_folder=True)
    params = {canonical(key): value for key, value in read_run_params(conf, assignments).items()}
    options = {"input_tokens": input_tokens, "output_tokens": output_tokens, "engine": engine}
    params |= {name: value for name, value in options.items() if value is not None}
    if context and params.keys() & {"input_tokens", "output_tokens", "dataset"}:
        raise InputError("--context sets the requests' lengths, so give no other lengths beside it")
    listed = _read_models(catalogue, models or ())
    if services := params.pop("services", None):
        listed += given_services(catalogue, services)
    if not listed:
        raise InputError("name a model: a hub id, a folder, a workload, or a file of services")
    question = Question(card, listed, mode, kind, concurrency, context, params)
    _print(fit_models(catalogue, question), form)


def _read_models(catalogue: Catalogue, words: Sequence[str]) -> list[Service | str]:
    """Return the models that the arguments name, with a file's services in the file's place."""
    files, models = LocalFiles(Path(), warn, is_fleet=True), list[Service | str]()
    for word in words:
        is_file = os.path.exists(word) or word.lower().endswith(SUFFIXES)  # noqa: PTH110 - it never raises.
        if is_file and not os.path.isdir(word):  # noqa: PTH112
            # A fleet's file may ask for isolation, which has no bearing on memory.
            listed = files.resolve({"services": word})["services"]
            rows = given_rows(catalogue, listed, MAX_SERVICES)
            stated = ({k: v for k, v in row.stated.items() if k != "isolation"} for row in rows)
            models += given_services(catalogue, list(stated))
        else:
            models.append(files.resolve({"model": word})["model"])
    return models


def _print(answer: MemoryFit, form: Format) -> None:
    rows: list[dict[str, Any]] = [each._asdict() for each in answer.models]
    if form is Format.JSON:
        print_json(answer._asdict() | {"models": rows})
        return
    if form is Format.CSV:
        common = {"fits": answer.fits, "card": answer.card, "mode": answer.mode}
        print_records([common | row for row in rows], form)
    else:
        columns = [key for key in _HEADINGS if any(row[key] is not None for row in rows)]
        print_table([_HEADINGS[key] for key in columns], [[r[k] for k in columns] for r in rows])
        for model in answer.models:
            _print_settings(model)
        print()
    for line in _verdict(answer):
        print_note(line, note_stream(form), bullet="")


def _print_settings(model: ModelFit) -> None:
    """Print a model's command with its variables, for a shell, and what its pod must ask for."""
    if model.program is None:
        return
    variables = [f"{name}={shlex.quote(value)}" for name, value in (model.env or {}).items()]
    lines = [" ".join([*variables, shlex.join([model.program, *(model.engine_args or ())])])]
    parts = {"resources": model.resources, "pod": model.pod}
    lines += [f"{name}: {json.dumps(part)}" for name, part in parts.items() if part]
    print(f"\n{printable(model.name)}:", *map(printable, lines), sep="\n  ")


def _verdict(answer: MemoryFit) -> list[str]:
    """Return the sentences that say whether the models fit, and if not, what would."""
    where = f"on one {answer.card} under {answer.mode}"
    if answer.fits:
        return [f"Fits {where}: {answer.needed_mib} of {answer.card_mib} MiB are needed.", _BASIS]
    short = f", by {answer.shortfall_mib} MiB" if answer.shortfall_mib else ""
    lines = [f"Does not fit {where}{short}: {answer.reason}."]
    if most := answer.fits_at_concurrency:
        lines.append(f"It would fit with a concurrency of at most {most} for each model.")
    if cards := answer.fits_on_cards:
        lines.append(f"It would fit on: {', '.join(cards)}.")
    else:
        lines.append(f"No listed card holds it under {answer.mode}.")
    return [*lines, _BASIS]
