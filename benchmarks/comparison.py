"""What the benchmarks share: alternating with a baseline, timing, and printing the results."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def alternate(sides: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Run each side once a round, and return its results.

    The order flips each round, so that drift favours no side.
    """
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(list(sides)) if number % 2 else sides:
            say(f"round {number + 1} of {rounds}: {name}")
            results[name].append(sides[name]())
    return results


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def command_seconds(command: Sequence[str | Path], **options: Any) -> float:
    return seconds(
        lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    )


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def print_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, busy = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    name = model[1] if model else platform.machine()
    print(f"{cores} cores of {name}, Python {platform.python_version()}, load {busy:.1f}")


def print_figures(figures: Mapping[str, Sequence[float]], unit: str) -> None:
    width = max(map(len, figures))
    for name, values in figures.items():
        spread = f"{min(values):.4g} to {max(values):.4g}, n={len(values)}"
        print(f"{name:{width}}  median {statistics.median(values):.4g} {unit} ({spread})")


def print_ratio(ours: Sequence[float], baseline: Sequence[float]) -> None:
    """Print the ratio of the medians, alone on a benchmark's last line for scripts to read."""
    print(f"{statistics.median(ours) / statistics.median(baseline):.4f}")
