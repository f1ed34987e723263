"""The command `plan burst`, and the logs that it can write of each simulated run."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import pyarrow as pa
import pyarrow.csv
import typer

from cotenant.cli.options import DECIMALS, FormatOption
from cotenant.cli.plan.shared import (
    ReportOption,
    SaveOption,
    StudyOption,
    WorkersOption,
    check_report_path,
    measured_behaviours,
    run_with_progress,
    save_outputs,
)
from cotenant.common.errors import InputError
from cotenant.common.files import whole_file, write_whole
from cotenant.common.tables.table import InputFile
from cotenant.common.text import printable
from cotenant.config.identity import IDEAL_MODE
from cotenant.planning.queueing import metrics
from cotenant.planning.queueing.options import BurstOptions
from cotenant.planning.queueing.simulation import QueueRun
from cotenant.planning.queueing.sweep import BurstSweep
from cotenant.planning.sweep import Outcome, Simulation, stop_if_abandoned
from cotenant.reporting.formats import Format, csv_text, print_rows, print_table
from cotenant.stack.progress import say, say_each

_DETAIL = "Detail of each run"
# Each panel of the help starts at this option.
_PANELS = {"dataset": "Jobs", "cluster_size": "Cluster", "waiting_policy": "Policy"}
_PANELS |= {"warmup_jobs": "Counting and filters"}
_MAIN_METRICS = {
    "cloud_jobs": "cloud jobs",
    "total_cloud_cost": "cloud cost",
    "saving_pct": "saving %",
    "avg_wait": "mean wait h",
    "99_wait_uncapped": "p99 wait h",
    "avg_jct": "mean JCT h",
    "cluster_utilization": "utilisation",
}
# A queue that grows without end has snapshots that grow with the square of the jobs.
MAX_SNAPSHOT_JOBS = 50_000_000
_TOTALS = ("pending", "queued", "reserved", "running", "finished")


def _with_sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add a command-line option to `command` for each field of `BurstOptions`.

    The options take plain text, which `BurstOptions` validates later.
    """
    *parameters, _ = inspect.signature(command).parameters.values()
    panel = ""
    for name, field in BurstOptions.model_fields.items():
        panel = _PANELS.get(name, panel)
        is_list = isinstance(field.default, list)
        defaults = field.default if is_list else [field.default]
        option = typer.Option(
            help=field.description,
            metavar=_metavar(field.annotation),
            rich_help_panel=panel,
            show_default=" ".join(str(each).removesuffix(".0") for each in defaults) or False,
        )
        annotation = (
            Annotated[list[str] | None, option] if is_list else Annotated[str | None, option]
        )
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    return command


def _metavar(annotation: object) -> str:
    if get_origin(annotation) is not list:
        return "VALUE"
    [item] = get_args(annotation)
    return DECIMALS if float in get_args(item) else "LIST"


def _detail_option(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel=_DETAIL)


@_with_sweep_options
def burst(
    jobs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A table of jobs, the output of Slurm's sacct, or a Helios or Philly trace.",
            rich_help_panel="Jobs",
        ),
    ] = None,
    study: StudyOption = None,
    workers: WorkersOption = 0,
    form: FormatOption = Format.TABLE,
    save: SaveOption = False,
    report: ReportOption = None,
    log: Annotated[
        Path | None,
        _detail_option("--log", "A new folder for the results and each job's outcome.", "DIR"),
    ] = None,
    events: Annotated[bool, _detail_option("--events", "With --log, also every event.")] = False,
    snapshot: Annotated[
        bool, _detail_option("--snapshot", "With --log, also each time's queue.")
    ] = False,
    verbose: Annotated[
        bool, _detail_option("--verbose", "Print every event on standard error.")
    ] = False,
    debug: Annotated[
        bool, _detail_option("--debug", "Also show the queue, and wait for Enter.")
    ] = False,
    **given: Any,
) -> None:
    """Simulate a job queue that overflows to the cloud: cost against waiting, for each policy.

    Times are in hours. Each list is an axis of the grid: --cluster-size 8 16.
    """
    set_options = {name: value for name, value in given.items() if value is not None}
    options = BurstOptions.parse(set_options, "the options")
    check_report_path(report)
    logger = RunLogger(log, events, snapshot, verbose or debug, debug)
    file = InputFile.read(jobs) if jobs else None
    behaviours = measured_behaviours(options.mode, study)
    sweep = BurstSweep(options, file, behaviours, logger.observe if logger.is_wanted else None)
    say_each(sweep.notes)
    logger.prepare(len(sweep.cases))
    sweep.load_kernel(lambda: say_each(["Compiling the simulator. This happens only once."]))
    if logger.verbose:
        outcomes = [sweep.run(case) for case in range(len(sweep.cases))]
    else:
        outcomes = run_with_progress(sweep, workers)
    devices = {mode: each.device_kind for mode, each in behaviours.items()}
    rows = [
        {**each.settings, **each.figures}
        | {"origin": "simulated", "measured_on": devices.get(each.settings["mode"])}
        for each in outcomes
    ]
    if form is Format.TABLE:
        _print_summary(outcomes, [mode for mode in devices if devices[mode] == "cpu"])
    else:
        print_rows(list(rows[0]), [list(row.values()) for row in rows], form)
    logger.finish(rows)
    inputs = {"jobs": [file]} if file else {}
    used = list(behaviours.values())
    settings = options.model_dump()
    save_outputs(Simulation("burst", settings, inputs, used, outcomes, sweep.notes), save, report)


def _print_summary(outcomes: Sequence[Outcome], cpu_modes: Sequence[str]) -> None:
    """Print each simulation's main metrics, beside the settings that vary between them."""
    first = outcomes[0].settings
    settings = [
        name
        for name in first
        if name in ("waiting_policy", "waiting_factor")
        or any(each.settings[name] != first[name] for each in outcomes)
    ]
    figures = dict(_MAIN_METRICS)
    if any(each.settings["mode"] != IDEAL_MODE for each in outcomes):
        figures |= {"useful_utilization": "useful", "avg_slowdown": "slowdown"}
    if any(each.figures["uncharged_trial_cost"] for each in outcomes):
        figures |= {"uncharged_trial_cost": "uncharged trials"}
    rows = [
        [*(_rounded(each.settings[name]) for name in settings), *map(each.figures.get, figures)]
        for each in outcomes
    ]
    print_table([*(name.replace("_", " ") for name in settings), *figures.values()], rows)
    source = printable(first["jobs_file"]) if first["dataset"] == "jobs" else first["dataset"]
    print(
        f"\nSimulated: {first['total_jobs']} jobs ({source}), with a warm-up of "
        f"{first['warmup_jobs']} at each end.\nCost is in GPU-hours; the saving is against zero, "
        "the policy that never waits."
    )
    if cpu_modes:
        print(printable(f"The sharing of {', '.join(cpu_modes)} was measured on CPUs, not a GPU."))


def _rounded(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value


@dataclass
class RunLogger:
    """Writes or prints the detail of each simulated run, as `--log` and `--verbose` ask."""

    folder: Path | None
    events: bool
    snapshot: bool
    verbose: bool
    pauses: bool

    def __post_init__(self) -> None:
        if not self.folder:
            if self.events or self.snapshot:
                raise InputError("--events and --snapshot write files; name a folder with --log")
            return
        with self._writing():
            if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
                raise InputError(
                    f"--log: {self.folder} is there already; name a new or empty folder"
                )

    @property
    def is_wanted(self) -> bool:
        return bool(self.folder or self.verbose)

    def prepare(self, cases: int) -> None:
        """Create the log folder, and refuse `--verbose` if several cases are to be simulated."""
        if self.verbose and cases > 1:
            raise InputError(
                f"--verbose and --debug follow one run, and the grid has {cases}; "
                "use --log DIR --events"
            )
        if self.folder:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)

    def observe(self, case: int, run: QueueRun) -> None:
        """Write a simulation's jobs, events and queue as CSV, or print its events, as asked."""
        if self.folder:
            with self._writing():
                _write_columns(self.folder / f"{case}-jobs.csv", metrics.job_columns(run))
                if self.events:
                    _write_columns(self.folder / f"{case}-events.csv", metrics.event_columns(run))
                if self.snapshot:
                    _write_queues(self.folder / f"{case}-queue.csv", run)
        if self.verbose:
            self._print_events(run)

    def finish(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Write the results of all cases into the log folder, if there is one."""
        if self.folder:
            numbered = [[case, *row.values()] for case, row in enumerate(rows)]
            text = csv_text(["case", *rows[0]], numbered)
            with self._writing():
                write_whole(self.folder / "results.csv", text)
            say(f"Wrote {self.folder.absolute()}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"--log: cannot write in {self.folder}: {error.strerror}") from None

    def _print_events(self, run: QueueRun) -> None:
        """Print every event in order. With `--debug`, wait for Enter after each point in time."""
        columns = metrics.event_columns(run)
        events = (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
        queues = metrics.queues(run)
        for time, simultaneous in groupby(events, lambda event: event["time_h"]):
            for event in simultaneous:
                totals = "  ".join(f"{name} {event[name]}" for name in _TOTALS)
                what = f"{time:.6f} h  job {event['job']} {event['event']:<9}"
                print(f"{what}  cloud_cost {event['cloud_cost']:.3f}  {totals}", file=sys.stderr)
            if self.pauses:
                print(f"queue {next(queues)[1]}  (Enter: next, c: to the end)", file=sys.stderr)
                self.pauses = sys.stdin.readline().strip(" ").lower() not in ("", "c\n")


def _write_columns(path: Path, columns: metrics.Columns) -> None:
    table = pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns.items()})
    with whole_file(path) as file:
        file.write(f"{','.join(columns)}\n".encode())
        plain = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(table, file, plain)


def _write_queues(path: Path, run: QueueRun) -> None:
    """Write the queue's jobs at each point in time as CSV, up to `MAX_SNAPSHOT_JOBS` in all."""
    written = 0
    with whole_file(path) as file:
        file.write(b"time_h,queued,jobs\n")
        for time, queue in metrics.queues(run):
            stop_if_abandoned()
            if (written := written + len(queue)) > MAX_SNAPSHOT_JOBS:
                say(f"{path} ends at {time:g} h, at its limit of {MAX_SNAPSHOT_JOBS} jobs.")
                return
            file.write(f"{time},{len(queue)},{' '.join(map(str, queue))}\n".encode())
