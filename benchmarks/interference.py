"""Measures how much Airflow and the collector change the throughput that a run measures.

One real run loads one tenant, pinned to a core, with all else on another. During its point the
two are stopped (SIGSTOP) for one half of each pair of windows, in a seeded random order. So both
halves have the same server and the same AIPerf, seconds apart.
"""

import argparse
import json
import math
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.comparison import print_figures, print_machine, say
from benchmarks.own_stack import await_success, new_home
from cotenant.stack.embedded_site import physical_cores
from cotenant.stack.processes import AIRFLOW_DAEMONS
from cotenant.study.verdict.statistics import log_mean
from tests.support.real_stack import RealStack, eventually

WINDOW_S = 4
# This much extra time covers the warm-up and AIPerf's start of the point.
_LEAD_S = 10
Window = tuple[int, int]


def process_tree(pid_file: Path) -> list[psutil.Process]:
    leader = psutil.Process(json.loads(pid_file.read_text())["pid"])
    return [leader, *leader.children(recursive=True)]


def pin_all_but_the_tenant(stack: RealStack, core: int) -> None:
    pid_files = [*stack.home.glob("logs/*.pid"), *stack.home.glob("node/*.pid")]
    everything = {psutil.Process(), *(each for file in pid_files for each in process_tree(file))}
    for process in everything - set(stack.processes("llama-server")):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [core])


@contextmanager
def stopped(processes: Sequence[psutil.Process]) -> Iterator[None]:
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def take_windows(stack: RealStack, pairs: int) -> dict[str, list[Window]]:
    """Alternate between windows with Airflow and the collector running and stopped."""
    windows: dict[str, list[Window]] = {"running": [], "stopped": []}
    order, [collector] = random.Random(42), stack.processes("collector.py")
    for _ in range(pairs):
        for state in order.sample(list(windows), 2):
            airflow = [
                each
                for name in AIRFLOW_DAEMONS
                for each in process_tree(stack.home / f"logs/{name}.pid")
            ]
            with stopped([*airflow, collector] if state == "stopped" else []):
                start_ns = time.time_ns()
                time.sleep(WINDOW_S)
                windows[state].append((start_ns, time.time_ns()))
    return windows


def tokens_per_s(requests: Sequence[dict[str, Any]], window: Window) -> float:
    """Return the throughput of the requests that lie wholly in the window.

    It is taken over the time from the first request's start to the last one's end.
    """
    own = [row for row in requests if window[0] <= row["start_ns"] and row["end_ns"] <= window[1]]
    if not own:
        raise SystemExit("A window holds no whole request, so the run gives no figure.")
    span_ns = max(row["end_ns"] for row in own) - min(row["start_ns"] for row in own)
    return sum(row["output_tokens"] for row in own) / span_ns * 1e9


def add_site(stack: RealStack, tenant_core: int, other_core: int) -> None:
    [device] = stack.site["devices"]
    site = stack.site | {"devices": [device | {"cores": [tenant_core]}], "load_cores": [other_core]}
    (stack.home / "templates/sites/one-core.yaml").write_text(yaml.safe_dump(site))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100, help=f"of windows of {WINDOW_S} s")
    pairs = parser.parse_args().pairs
    if len(cores := physical_cores()) < 2:
        raise SystemExit("This needs two cores.")
    (other_core, *_), *_, (tenant_core, *_) = cores
    print_machine()
    with new_home() as stack:
        stack.up()
        add_site(stack, tenant_core, other_core)
        duration_s = math.ceil(2.1 * pairs * WINDOW_S) + _LEAD_S
        run = stack.trigger(
            "bench_cpu_exclusive", site="one-core", concurrency=[1], duration_s=duration_s
        )
        eventually(lambda: run.stored("requests") or run.get()["state"] == "failed")
        pin_all_but_the_tenant(stack, other_core)
        say(f"taking {pairs} pairs of windows")
        time.sleep(2)
        windows = take_windows(stack, pairs)
        await_success(run)
        requests = [row for row in run.stored("requests") if row["succeeded"]]
    rates = {state: [tokens_per_s(requests, w) for w in own] for state, own in windows.items()}
    print_figures(rates, "tokens/s")
    ratios = [one / other for one, other in zip(rates["running"], rates["stopped"], strict=True)]
    ratio = statistics.geometric_mean(ratios)
    if estimate := log_mean(ratios):
        low, high = (100 * (ratio * estimate.reach**side - 1) for side in (-1, 1))
        print(f"effect {100 * (ratio - 1):+.2f}%, 95% interval {low:+.2f}% to {high:+.2f}%")
    print(f"{ratio:.4f}")


if __name__ == "__main__":
    main()
