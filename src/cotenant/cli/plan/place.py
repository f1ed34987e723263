"""The command `plan place`, which simulates placement policies on a cluster."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import typer

from cotenant.cli.options import FormatOption, KubeconfigOption, warn
from cotenant.cli.plan.shared import (
    ClusterOption,
    ModeOption,
    ReportOption,
    SaveOption,
    SiteOption,
    StudyOption,
    WorkersOption,
    check_report_path,
    measured_behaviours,
    read_cluster,
    run_with_progress,
    save_outputs,
)
from cotenant.common.errors import InputError
from cotenant.common.files import write_whole
from cotenant.common.tables.table import InputFile
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.placement.fragmentation import CAUSES
from cotenant.planning.placement.options import PlaceOptions
from cotenant.planning.placement.replay import current_cluster_files
from cotenant.planning.placement.summary import Summary, summarise
from cotenant.planning.placement.sweep import PlaceSweep
from cotenant.planning.report.stranded import print_before_results
from cotenant.planning.stranded.analysis import Stranded, stranded
from cotenant.planning.stranded.files import reduce_snapshot
from cotenant.planning.sweep import Simulation
from cotenant.reporting.formats import Format, csv_text, print_json, print_rows, print_table

_ALLOCATION_COLUMNS = {
    "at 100%": "allocation_at_100",
    "sd": "allocation_at_100_sd",
    "at 130%": "allocation_at_130",
    "sd ": "allocation_at_130_sd",
}
_MODE_COLUMNS = {
    "sharing loss": "sharing_loss_at_100",
    "work": "work_at_100",
    "slowdown": "slowdown_at_100",
    "measured on": "measured_on",
}


def place(
    nodes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The nodes: a table, or kubectl's JSON.")
    ] = None,
    pods: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The pods that arrive, in either form. Takes a list."),
    ] = None,
    cluster: ClusterOption = None,
    site: SiteOption = None,
    kubeconfig: KubeconfigOption = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="random, dotprod, clustering, packing, bestfit, fgd or leastwaste. Takes a list; "
            "by default all."
        ),
    ] = None,
    mode: ModeOption = None,
    study: StudyOption = None,
    repeats: Annotated[
        int | None, typer.Option(help="How many orders of arrival are tried; by default 10.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the first repeat; by default 42.")] = None,
    curves: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the mean curves, as CSV.")
    ] = None,
    workers: WorkersOption = 0,
    save: SaveOption = False,
    report: ReportOption = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Simulate how much of a cluster's GPUs each placement policy puts to use."""
    given = {"policy": policy, "mode": mode, "repeats": repeats, "seed": seed}
    options = PlaceOptions.parse({k: v for k, v in given.items() if v is not None}, "bad option")
    check_report_path(report)
    paths = [nodes, kubeconfig, *(pods or []), *(cluster or [])]
    _check_outputs({"--curves": curves, "--report": report}, list(filter(None, paths)))
    read = PlaceInputs.read(nodes, pods or [], cluster or [], site, kubeconfig)
    behaviours = measured_behaviours(options.mode, study)
    sweep = PlaceSweep(options, read.nodes, read.pods, behaviours)
    for note in sweep.notes:
        warn(note)
    if answer := read.stranded():
        print_before_results(answer, form)

    outcomes = run_with_progress(sweep, workers)
    summaries = summarise(outcomes)
    _print_summaries(summaries, behaviours, form, {"stranded": answer.summary} if answer else {})
    if curves:
        _write_curves(curves, summaries, behaviours)
    inputs = read.by_option
    used = [*behaviours.values()]
    simulation = Simulation("place", options.model_dump(), inputs, used, outcomes, sweep.notes)
    save_outputs(simulation, save, report)


def _check_outputs(outputs: Mapping[str, Path | None], inputs: Sequence[Path]) -> None:
    """Refuse an output path that cannot be written, or that is also an input or another output."""
    used = list(inputs)
    for option, path in outputs.items():
        if path is None:
            continue
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise InputError(f"{option}: {path} is a folder, or lies in one that does not exist")
        if any(_is_same_file(path, other) for other in used):
            raise InputError(f"{option}: {path} is named twice, and would be overwritten")
        used.append(path)


def _is_same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def _identifying_columns(summary: Summary, behaviours: Mapping[str, Behaviour]) -> dict[str, Any]:
    """Return the leading columns of a result's row: `origin`, its settings and `measured_on`.

    `measured_on` is the kind of device, GPU or CPU, on which its sharing mode was measured.
    """
    behaviour = behaviours.get(summary.settings["mode"])
    measured_on = behaviour.device_kind if behaviour else None
    return {"origin": "simulated", **summary.settings, "measured_on": measured_on}


def _print_summaries(
    summaries: Sequence[Summary],
    behaviours: Mapping[str, Behaviour],
    form: Format,
    extra_json: Mapping[str, Any],
) -> None:
    rows = [_identifying_columns(summary, behaviours) for summary in summaries]
    for row, summary in zip(rows, summaries, strict=True):
        for name, mean in summary.means.items():
            row |= {name: mean, f"{name}_sd": summary.deviations[name]}
    if form is Format.JSON:
        found = [
            {**row, **extra_json, "curve": each.curve}
            for row, each in zip(rows, summaries, strict=True)
        ]
        print_json(found[0] if len(found) == 1 else found)
    elif form is Format.CSV:
        print_rows(list(rows[0]), [list(row.values()) for row in rows], form)
    else:
        _print_tables(rows, has_modes=bool(behaviours))


def _print_tables(rows: Sequence[Mapping[str, Any]], has_modes: bool) -> None:
    causes = {"all": "fragmentation_at_100"} | {
        cause.replace("_", " "): f"fragmentation_{cause}_at_100"
        for cause in CAUSES
        if has_modes or cause != "tenant_limit"
    }
    tables = {
        "Simulated allocation, in % of all GPUs, by the demand that has arrived": (
            _ALLOCATION_COLUMNS
        ),
        "\nSimulated fragmentation at 100%, in % of all GPUs, by cause": causes,
    }
    if has_modes:
        tables["\nSimulated cost of sharing at 100%; loss and work in % of all GPUs"] = (
            _MODE_COLUMNS
        )
    for title, figures in tables.items():
        columns = {axis: axis for axis in ("pods", "mode", "policy")} | figures
        print(title)
        print_table(list(columns), [[row[key] for key in columns.values()] for row in rows], 2)


def _write_curves(
    path: Path, summaries: Sequence[Summary], behaviours: Mapping[str, Behaviour]
) -> None:
    rows = [
        _identifying_columns(each, behaviours) | dict(row)
        for each in summaries
        for row in each.curve
    ]
    text = csv_text(list(rows[0]), [list(row.values()) for row in rows])
    try:
        write_whole(path, text)
    except OSError as error:
        raise InputError(f"--curves: cannot write {path}: {error.strerror}") from None


class PlaceInputs(NamedTuple):
    """The nodes and the lists of pods to simulate, read from files or from a live cluster."""

    nodes: InputFile
    pods: list[InputFile]
    # The same files by option, as they may be stored. A cluster's files hold only the fields that
    # are read.
    by_option: dict[str, list[InputFile]]

    @classmethod
    def read(
        cls,
        nodes: Path | None,
        pods: Sequence[Path],
        cluster: Sequence[Path],
        site: str | None,
        kubeconfig: Path | None,
    ) -> Self:
        is_own_cluster = bool(cluster or site is not None or kubeconfig)
        if is_own_cluster == bool(nodes) or not (is_own_cluster or pods):
            raise InputError(
                "give --nodes and --pods, or else your own cluster by --cluster, --site or "
                "--kubeconfig"
            )
        lists = [reduce_snapshot(InputFile.read(path)) for path in pods]
        file = (
            reduce_snapshot(InputFile.read(nodes))
            if nodes
            else read_cluster(cluster, site, kubeconfig)
        )
        assert file
        option = "nodes" if nodes else "cluster" if cluster else "site"
        return cls(file, lists or [file], {option: [file]} | ({"pods": lists} if lists else {}))

    def stranded(self) -> Stranded | None:
        """Return the GPU capacity that the cluster's present pods leave free but unusable.

        Return None if the inputs are not a snapshot of a real cluster.
        """
        files = current_cluster_files(self.nodes, self.pods)
        return stranded(files) if files else None
