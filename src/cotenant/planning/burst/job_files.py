"""Reads a user's jobs: a table, an export of Slurm's sacct, or a trace of Helios or Philly."""

import re
from dataclasses import replace

import numpy as np

from cotenant.errors import InputError
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.burst.job_states import (
    NEVER_RAN,
    NOT_COMPLETED,
    has_completed,
    notes_on_jobs,
)
from cotenant.planning.burst.job_times import TIME_COLUMNS, arrivals, runtimes
from cotenant.planning.burst.jobs import Floats, JobFile, Jobs, hourly_price
from cotenant.planning.burst.philly import read_philly
from cotenant.planning.burst.sacct import EXPORT_COMMAND, read_sacct
from cotenant.planning.burst.sacct_text import find_header
from cotenant.planning.table import InputFile, Table
from cotenant.planning.table_columns import bare_name
from cotenant.spec.burst_options import MAX_JOBS
from cotenant.spec.yaml_input import decode_text

_MAX_COUNT = 1e6
_COST_TOLERANCE = 0.05
_HEAD_BYTES = 2**16
_COLUMNS = {
    **TIME_COLUMNS,
    "job_id": [],
    "state": [],
    "status": [],
    "gpus": ["gpu_num", "num_gpus", "num_gpu", "gpu_count", "ngpus", "gpus_requested", "req_gpus"],
    "gpu": [],
    "cpus": ["cpu_num", "num_cpus", "num_cpu", "cpu_count", "ncpus"],
    "cpu": [],
    "nodes": ["node_num", "num_nodes", "node_count", "nnodes"],
    "cost": ["cloud_cost"],
}
_HELIOS_COLUMNS = {"vc", "gpunum", "cpunum", "nodenum", "state", "submittime", "duration"}


def read_jobs(file: InputFile, completed_only: bool = False, as_helios: bool = False) -> JobFile:
    """Return every job that ran, however it ended, since it held its GPUs meanwhile.

    `as_helios` is the user's word that a table is of that trace, whatever columns it has lost.
    """
    # The start of a file shows its format, even if it is cut within a character.
    start = file.content[:_HEAD_BYTES].decode("ascii", errors="ignore").replace("\0", "")
    if re.match(r'\s*(\[\s*[{\]]|\{\s*")', start):
        if re.match(r'\s*\{\s*"(jobs|meta)"', start):
            raise InputError(
                f"{file.name}: sacct's JSON is not read. Export with: {EXPORT_COMMAND}"
            )
        return read_philly(decode_text(file.content), file.name, completed_only)
    if find_header(start) and (header := find_header(text := decode_text(file.content))):
        return read_sacct(text, header, file.name, completed_only)
    if re.match(r"\s*\d.*\bcpu=\d+,", start):
        raise InputError(
            f"{file.name}: this export of sacct has no header. Make one with: {EXPORT_COMMAND}"
        )
    table = _without_steps(Table(file, _COLUMNS, (), MAX_JOBS))
    headings = set(map(bare_name, table.headings))
    is_helios = headings >= ({"state", "submittime", "duration"} if as_helios else _HELIOS_COLUMNS)
    return _read_table(table, "helios" if is_helios else "jobs", completed_only)


def _without_steps(table: Table) -> Table:
    """Drop the steps that a table made from sacct's still has, as they repeat their job's GPUs."""
    ids = table.texts("job_id") if "job_id" in table else []
    if not any(each.endswith((".batch", ".extern")) for each in ids):
        return table
    jobs = set(ids)
    return table.only(
        np.array(["." not in each or each.partition(".")[0] not in jobs for each in ids])
    )


def _read_table(whole: Table, form: str, completed_only: bool) -> JobFile:
    state = "state" if "state" in whole else "status"
    left_out = {NOT_COMPLETED: 0}
    if completed_only:
        if state not in whole:
            raise whole.lacks("state, which job_states completed needs")
        is_completed = np.array(list(map(has_completed, whole.texts(state))))
        whole, left_out[NOT_COMPLETED] = whole.only(is_completed), int((~is_completed).sum())
        if not len(whole):
            raise InputError(f"{whole.source}: no job's state is COMPLETED or TIMEOUT")
    runtime, is_running = runtimes(whole, whole.texts(state), "s" if form == "helios" else "")
    has_run = ~np.isnan(runtime)
    table = whole if has_run.all() else whole.only(has_run)
    left_out[NEVER_RAN] = len(whole) - len(table)
    notes = notes_on_jobs(table.source, len(table), left_out, int(is_running.sum()))
    absent = [name for name in ("cpus", "nodes", "cost") if _counted(table, name) not in table]
    if absent and table.ignored and form != "helios":
        notes.append(
            f"{table.source} has no column {', '.join(absent)}, so the default is taken. "
            f"Ignored: {', '.join(table.ignored):.200}."
        )
    # Schedulers' traces record no node for some jobs.
    jobs = _jobs(table, arrivals(table), runtime[has_run], least_nodes=int(state not in table))
    costs = _costs(table, jobs)
    if not np.isclose(costs.sum(), jobs.cost.sum(), rtol=_COST_TOLERANCE):
        notes.append(
            f"{table.source}: its costs add up to {costs.sum():.6g}, but its jobs to "
            f"{jobs.cost.sum():.6g} GPU-hours. They are used as GPU-hours, by linear_cost too; "
            "if they are money, remove the column."
        )
    return _job_file(form, table, replace(jobs, cost=costs), notes)


def _costs(table: Table, jobs: Jobs) -> Floats:
    """Policies and budgets take a cost to be GPU-hours, so money would change the waits."""
    given = table.numbers("cost", default=np.nan)
    costs = np.where(np.isnan(given), jobs.cost, given)
    if re.search("[$€£¥]", table.heading("cost")):
        raise InputError(
            f"{table.source}: the column {table.heading('cost')!r:.80} is money, but a cost is in "
            "GPU-hours. Remove it, and it is computed"
        )
    return costs


def _job_file(form: str, table: Table, jobs: Jobs, notes: list[str]) -> JobFile:
    """The table itself is large, and is let go."""
    source = table.source
    headings = {name: table.heading(_counted(table, name)) for name in ("gpus", "cpus", "nodes")}

    def where(line: int, name: str) -> str:
        return f"{source}, line {line}, column {headings[name]}"

    return JobFile(form, jobs.by_arrival(), where, notes)


def _jobs(table: Table, arrival: Floats, runtime: Floats, least_nodes: int) -> Jobs:
    column = _counted(table, "gpus")
    if column not in table:
        raise table.lacks("gpus")
    gpus = table.numbers(column, most=_MAX_COUNT)
    cpus = table.numbers(_counted(table, "cpus"), most=_MAX_COUNT, default=0)
    nodes = table.numbers("nodes", least=least_nodes, most=_MAX_COUNT, whole=True, default=1)
    is_part = gpus % 1 > 0
    for wrong, name, why in (
        (is_part & (gpus > 1), column, "only one GPU can be divided; above 1, give a whole number"),
        (is_part & (gpus < 1 / WHOLE), column, f"the least fraction of a GPU is {1 / WHOLE}"),
        (is_part & (nodes > 1), "nodes", "a fraction of one GPU cannot span nodes"),
    ):
        if wrong.any():
            raise table.refusal(int(wrong.argmax()), name, why)
    cost = hourly_price(gpus, cpus) * runtime
    return Jobs(arrival, runtime, gpus, cpus, nodes.clip(1).astype(np.int64), cost, table.lines)


def _counted(table: Table, name: str) -> str:
    """Beside `gpus`, a column `gpu` is more likely the model's name."""
    singular = name.removesuffix("s")
    return singular if name not in table and singular in table else name
