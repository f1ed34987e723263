"""Small queue simulations, and modes whose behaviour is made up."""

from cotenant.common.tables.table import InputFile
from cotenant.planning.behaviour import Behaviour, FixedShare, Sharing
from cotenant.planning.queueing import metrics
from cotenant.planning.queueing.options import BurstOptions
from cotenant.planning.queueing.sweep import BurstSweep

HEADER = "arrival_h,runtime_h,gpus,cpus,nodes"
_HALVES = Sharing(tenants=2, share_milli=500, slowdown=1.5)
_THIRDS = Sharing(tenants=3, share_milli=333, slowdown=2.5)
BEHAVIOURS = {
    "alone": Behaviour(mode="alone"),
    "pairs": Behaviour(mode="pairs", sharings=[_HALVES]),
    "threes": Behaviour(mode="threes", sharings=[_HALVES, _THIRDS], overhead_milli=50),
    "slices": Behaviour(
        mode="slices",
        sharings=[_HALVES],
        is_capped=True,
        fixed_shares=[FixedShare(name="3g", gives_milli=430, takes_milli=500)],
    ),
}


def jobs_file(rows):
    """Return a table of jobs from rows of arrival, runtime, GPUs, and optionally CPUs and nodes."""
    lines = [
        ",".join(map(str, [*row, 0, 1][:5] if len(row) == 3 else [*row, 1][:5])) for row in rows
    ]
    return InputFile("jobs.csv", "\n".join([HEADER, *lines]).encode())


def sweep_of(file, observer=None, **options):
    return BurstSweep(BurstOptions.parse(options, "the options"), file, BEHAVIOURS, observer)


class Simulated:
    """One finished simulation, by default on one node and without a warm-up."""

    def __init__(self, rows, **options):
        runs = []
        options = {"cluster_size": 1, "warmup_jobs": 0} | options
        file = jobs_file(rows) if rows else None
        sweep = sweep_of(file, lambda _, run: runs.append(run), **options)
        assert len(sweep.cases) == 1
        self.settings, self.figures, _ = sweep.run(0)
        [self.run] = runs
        self.jobs = {name: list(cells) for name, cells in metrics.job_columns(self.run).items()}
