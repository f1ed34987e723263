"""Measures the queue simulator's speed on one core, beside the same rules in plain Python.

Run it with: ./run bench burst-speed
Times are CPU time, and include the set-up and the metrics but not the compilation.
The ratio is of the time for the same 1,000 jobs under Starburst.
"""

import argparse
import io
from functools import partial
from typing import Any

import numpy as np

from benchmarks.comparison import alternate, cpu_seconds, print_figures, print_machine, print_ratio
from cotenant.common.tables.sheets import Numbers, read_sheet
from cotenant.common.tables.table import InputFile
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.queueing.jobs import Jobs
from cotenant.planning.queueing.simulation import QueueRun
from cotenant.reporting.formats import print_table
from tests.support.burst_oracle import Oracle
from tests.support.bursts import BEHAVIOURS, sweep_of

STARBURST = {"waiting_policy": "linear_cost-0.076", "loop": 1, "max_queue_length": 30}
OVERLOAD = {"waiting_policy": "infinite", "arrival_rate": 100}
CASES: dict[str, dict[str, Any]] = {
    "Starburst": STARBURST,
    "Star-Wait": STARBURST
    | {"waiting_policy": "linear_capacity-0.77", "long_job_thres": 0.25, "preempt_cloud_ratio": 3},
    "constant, backfill": {"waiting_policy": "constant-1", "backfill": 1},
    "Starburst, slowed fractions": STARBURST | {"fractional_pct": 50, "mode": "threes"},
    "infinite, overloaded, loop": OVERLOAD | {"loop": 1},
    "infinite, overloaded, backfill": OVERLOAD | {"backfill": 1},
}
PLAIN_JOBS = 1000


def kernel_speed(options: dict[str, Any], count: int) -> int:
    """Return the jobs per second of the compiled simulator."""
    sweep = sweep_of(None, **{"total_jobs": count, "warmup_jobs": 0, "arrival_rate": 70} | options)
    return int(sweep.run(0).figures["jobs_per_s"])


def observed(options: dict[str, Any], count: int) -> QueueRun:
    runs = []
    given = {"total_jobs": count, "warmup_jobs": 0, "arrival_rate": 70} | options
    sweep_of(None, lambda _, run: runs.append(run), **given).run(0)
    return runs[0]


def plain_speed(options: dict[str, Any]) -> int:
    """Return the jobs per second of the plain Python simulator."""
    run = observed(options, PLAIN_JOBS)
    oracle = Oracle(run.jobs, run.point, BEHAVIOURS.get(run.point.mode))
    return round(PLAIN_JOBS / cpu_seconds(oracle.run))


def as_file(jobs: Jobs) -> InputFile:
    columns = [np.arange(len(jobs)), jobs.arrival, jobs.runtime, jobs.gpus, jobs.cpus, jobs.cost]
    header = "job,arrival_h,runtime_h,gpus,cpus,cost"
    content = io.BytesIO()
    np.savetxt(
        content, np.transpose(columns), "%d,%.6f,%.6f,%d,%d,%.6f", header=header, comments=""
    )
    return InputFile("jobs.csv", content.getvalue())


def read_cell_by_cell(file: InputFile) -> list[float]:
    sheet = read_sheet(file.content.decode(), file.name, ["gpus"])
    cells = [cell for line in sheet.lines for cell in line.cells.values()]
    numbers = Numbers(cells, sheet.separator)
    return [numbers.read(cell) for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    counts = parser.parse_args().jobs
    print_machine()
    print("Jobs a second on 64 nodes of 8 GPUs, loaded to 98% (overloaded: 141%)")
    rows = [
        [name, plain_speed(options), *(kernel_speed(options, count) for count in counts)]
        for name, options in CASES.items()
    ]
    print_table(["case", f"plain Python, {PLAIN_JOBS} jobs", *map("{} jobs".format, counts)], rows)
    jobs = observed(STARBURST, max(counts)).jobs
    sample = jobs.take(np.arange(min(len(jobs), 20_000)))
    whole = cpu_seconds(partial(read_jobs, as_file(jobs)))
    slow = cpu_seconds(partial(read_cell_by_cell, as_file(sample)))
    print(
        f"\nReading {len(jobs)} jobs takes {whole:.1f} s: {len(jobs) / whole:.0f} rows a second, "
        f"against {len(sample) / slow:.0f} cell by cell.\n"
    )
    sides = {
        "compiled": lambda: 1e6 / kernel_speed(STARBURST, PLAIN_JOBS),
        "plain Python": lambda: 1e6 / plain_speed(STARBURST),
    }
    per_job = alternate(sides, rounds=5)
    print_figures(per_job, "µs a job")
    print_ratio(per_job["compiled"], per_job["plain Python"])


if __name__ == "__main__":
    main()
