"""Times storing a million request records, against `psql \\copy` of the same rows ready-made.

The last line is the ratio from parsed records. It needs about 7 GB of temporary disk space.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from uuid import uuid4

from benchmarks import comparison
from benchmarks.made_up_exports import write_export
from benchmarks.scratch_warehouse import execute, scratch_warehouse
from cotenant.benchmark.metrics.pod_output import RECORDS_FILE, parse_records
from cotenant.benchmark.metrics.records import Phase, TenantLoad
from cotenant.benchmark.store.measurements import copy_requests
from cotenant.common.paths import home_dir
from cotenant.stack.postgres import postgres_programs
from cotenant.stack.state import SUPERUSER, WAREHOUSE_ROLE
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.reading import ask

PARSED, FILES, BASELINE = "from parsed records", "from AIPerf's files", "psql \\copy"
_EMPTY = "TRUNCATE store.requests, store.studies, store.imports CASCADE"


@cache
def parsed(folder: Path) -> TenantLoad:
    with (folder / RECORDS_FILE).open("rb") as file:
        return TenantLoad(folder.name, Phase(0, 0), parse_records(file, folder.name))


def store_parsed(url: str, folders: list[Path]) -> float:
    """Store the folders' records, and return the seconds that it took without the parsing."""
    loads = [parsed(folder) for folder in folders]

    def store() -> None:
        with engine_at(url).begin() as connection:
            copy_requests(connection, uuid4(), 1, uuid4(), loads)

    return comparison.seconds(store)


def import_files(folders: list[Path], peaks_mb: list[float]) -> float:
    """Run `cotenant import`, add its peak memory to `peaks_mb`, and return its seconds."""

    def run() -> None:
        command = [Path(sys.executable).with_name("cotenant"), "import", *folders, "--mode", "mps"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            messages = child.stderr.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(messages.decode())
        peaks_mb.append(usage.ru_maxrss * 1024 / 1e6)

    return comparison.seconds(run)


def psql(url: str, command: str) -> float:
    return comparison.command_seconds([postgres_programs() / "bin/psql", "-X", "-c", command, url])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--tenants", type=int, default=1, help="folders to spread them over")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    each = given.records // given.tenants
    comparison.print_machine()
    # The parsed records stay in a process of their own, or a child's peak would start from them.
    with scratch_warehouse() as state, ProcessPoolExecutor(1, get_context("spawn")) as holder:
        url, rows = state.database_url(WAREHOUSE_ROLE), home_dir() / "rows.tsv"
        folders = [home_dir() / f"tenant-{number}" for number in range(given.tenants)]
        comparison.say("writing the records")
        for seed, folder in enumerate(folders):
            write_export(folder, each, seed)
        size_gb = sum((folder / RECORDS_FILE).stat().st_size for folder in folders) / 1e9

        def from_parsed() -> float:
            return holder.submit(store_parsed, url, folders).result()

        def into_an_empty_warehouse(load: Callable[[], float]) -> float:
            shutil.rmtree(home_dir() / "artifacts", ignore_errors=True)
            execute(url, _EMPTY)
            execute(state.database_url(SUPERUSER), "CHECKPOINT")
            os.sync()
            seconds = load()
            [(stored,)] = ask(url, "SELECT count(*) FROM store.requests").rows
            if stored != each * given.tenants:
                sys.exit(f"{stored} records were stored")
            return seconds

        from_parsed()
        psql(url, f"\\copy store.requests TO '{rows}'")
        peaks_mb: list[float] = []
        loads = {
            PARSED: from_parsed,
            BASELINE: partial(psql, url, f"\\copy store.requests FROM '{rows}'"),
            FILES: partial(import_files, folders, peaks_mb),
        }
        sides = {name: partial(into_an_empty_warehouse, load) for name, load in loads.items()}
        times = comparison.alternate(sides, given.rounds)
    print(f"{each * given.tenants:,} records, {size_gb:.2f} GB in AIPerf's files")
    comparison.print_figures(times, "s")
    from_files = statistics.median(times[FILES]) / statistics.median(times[BASELINE])
    print(f"{FILES}: {from_files:.2f} times the baseline, {max(peaks_mb):.0f} MB at the peak")
    comparison.print_ratio(times[PARSED], times[BASELINE])


if __name__ == "__main__":
    main()
