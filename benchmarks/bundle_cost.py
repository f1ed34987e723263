"""Measures the peak memory and time of `export`, `verify`, `import`, `backup` and `restore`.

A million requests need about 12 GB of temporary disk space, and 8 GB of memory to make them up.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from uuid import UUID, uuid4

from benchmarks import comparison
from benchmarks.made_up_run import store_run
from benchmarks.scratch_warehouse import execute, scratch_warehouse
from cotenant.common.paths import home_dir
from cotenant.exchange.upgrade import migrate_external
from cotenant.stack.state import SUPERUSER, WAREHOUSE_ROLE, StackState

_ROOT = Path(__file__).parents[1]


# The command prints its own peak memory. `ru_maxrss` would include that of the calling process.
_MEASURED_COMMAND = """
import atexit, pathlib, sys
atexit.register(lambda: sys.stderr.write(pathlib.Path("/proc/self/status").read_text()))
from cotenant.cli.main import main
main()
"""


def run_command(*arguments: object, **environment: str) -> tuple[float, float, float]:
    """Run a command, and return its peak memory in MB, its CPU seconds and its wall seconds."""
    command = [
        sys.executable,
        "-c",
        _MEASURED_COMMAND,
        *map(str, arguments),
    ]
    started, quiet = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as child:
        messages = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(messages.decode())
    cpu_s = usage.ru_utime + usage.ru_stime
    peak_kib = int(re.findall(rb"VmHWM:\s*(\d+)", messages)[-1])
    return peak_kib * 1024 / 1e6, cpu_s, time.monotonic() - started


def new_warehouse_env(state: StackState) -> dict[str, str]:
    """Return the variables that lead to a new warehouse and a new home."""
    name = f"other_{uuid4().hex}"
    execute(state.database_url(SUPERUSER), f"CREATE DATABASE {name} OWNER {WAREHOUSE_ROLE}")
    url = f"{state.database_url(WAREHOUSE_ROLE).rpartition('/')[0]}/{name}"
    migrate_external(url, [])
    return {"COTENANT_WAREHOUSE_URL": url, "COTENANT_HOME": str(home_dir() / name)}


def store_in_child(url: str, requests: int, points: int, samples: int) -> UUID:
    # Use a separate process, or each command's peak memory would start from this process's.
    with ProcessPoolExecutor(1, get_context("spawn")) as maker:
        return maker.submit(store_run, url, requests, points, samples).result()


def measure(requests: int, points: int, samples: int) -> None:
    print(f"\n{requests:,} requests in {points:,} points, and {samples:,} samples", flush=True)
    with scratch_warehouse() as state:
        run_id = store_in_child(state.database_url(WAREHOUSE_ROLE), requests, points, samples)
        bundle, backup = home_dir() / "bundle", home_dir() / "backup"
        for arguments, environment in (
            (("export", run_id, "--out", bundle, "--anonymise"), {}),
            (("verify", bundle), {}),
            (("import", bundle), new_warehouse_env(state)),
            (("backup", "--out", backup), {}),
            (("restore", backup), new_warehouse_env(state)),
        ):
            peak_mb, cpu_s, wall_s = run_command(*arguments, **environment)
            figures = f"{peak_mb:6.0f} MB {cpu_s:7.1f} s of CPU {wall_s:7.1f} s"
            print(f"  {arguments[0]:8}{figures}", flush=True)


def measure_commit(commit: str, arguments: list[str]) -> None:
    """Run an earlier commit's own copy of this benchmark, since internal imports differ."""
    archive = subprocess.check_output(["git", "-C", _ROOT, "archive", commit])
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        if not Path(folder, "benchmarks/bundle_cost.py").exists():
            sys.exit(f"The commit {commit} is older than this benchmark.")
        print(f"\nWith the code of {commit}:", flush=True)
        command = [sys.executable, "-m", "benchmarks.bundle_cost", *arguments]
        environment = os.environ | {"PYTHONPATH": f"{folder}/src"}
        subprocess.run(command, cwd=folder, env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--point-size", type=int, help="requests in a point; by default all")
    parser.add_argument("--samples", type=float, default=0.1, help="device samples a request")
    parser.add_argument("--baseline", metavar="COMMIT", help="measure it too, at 100,000 requests")
    given = parser.parse_args()
    comparison.print_machine()
    for requests in given.requests:
        points = requests // (given.point_size or requests)
        measure(requests, points, round(requests * given.samples))
    if given.baseline:
        size = [f"--point-size={given.point_size}"] if given.point_size else []
        measure_commit(given.baseline, ["--requests=100000", f"--samples={given.samples}", *size])


if __name__ == "__main__":
    main()
