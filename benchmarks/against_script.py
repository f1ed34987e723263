"""Runs the same benchmark through cotenant and through a plain script, and compares the two.

The benchmarks device-time, idle-gap and start-spread each print one ratio of this comparison.
"""

import argparse
from collections.abc import Callable
from datetime import datetime
from functools import partial

from benchmarks.comparison import alternate, print_figures, print_machine, print_ratio
from benchmarks.device_turn import (
    DURATION_S,
    LEVELS,
    TENANTS,
    TOKENS_IN,
    TOKENS_OUT,
    Request,
    Turn,
    turn_of,
)
from benchmarks.own_stack import await_success, new_home
from benchmarks.plain_script import script_turn
from cotenant.stack.airflow.services import stop_airflow
from tests.support.real_stack import RealStack

_FIGURES: dict[str, tuple[str, Callable[[Turn], list[float]]]] = {
    "device held": ("s", lambda turn: [turn.held_s]),
    "idle gap": ("s", lambda turn: turn.gaps_s),
    "spread of first requests": ("ms", lambda turn: turn.spreads_ms),
}


def cotenant_turn(stack: RealStack) -> Turn:
    """Run the benchmark as a DAG, and return its timings."""
    stack.up()
    run = stack.trigger(
        "bench_cpu_partition",
        tenants=TENANTS,
        concurrency=LEVELS,
        duration_s=DURATION_S,
        input_tokens=TOKENS_IN,
        output_tokens=TOKENS_OUT,
    )
    await_success(run)
    # This is a little longer than the lease, which is taken and released inside these two tasks.
    start = datetime.fromisoformat(run.get("/taskInstances/lease")["start_date"])
    end = datetime.fromisoformat(run.get("/taskInstances/teardown")["end_date"])
    levels = {point["point_id"]: point["concurrency"] for point in run.stored("points")}
    requests = [
        Request(levels[row["point_id"]], row["tenant"], row["start_ns"], row["end_ns"])
        for row in run.stored("requests")
        if row["succeeded"] and not row["is_warmup"]
    ]
    return turn_of((end - start).total_seconds(), requests)


def _script_turn_without_airflow(stack: RealStack) -> Turn:
    stop_airflow()
    return script_turn(stack)


def compare(figure: str, description: str | None) -> None:
    """Print all three timings, which come from the same runs, and then the ratio of `figure`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=2, help="each takes about 6 minutes")
    rounds = parser.parse_args().rounds
    print_machine()
    with new_home() as stack:
        sides = {"cotenant": cotenant_turn, "script": _script_turn_without_airflow}
        turns = alternate({name: partial(side, stack) for name, side in sides.items()}, rounds)
    values = {
        name: {side: [x for turn in own for x in read(turn)] for side, own in turns.items()}
        for name, (_, read) in _FIGURES.items()
    }
    for name, (unit, _) in _FIGURES.items():
        print_figures({f"{name}, {side}": own for side, own in values[name].items()}, unit)
    print_ratio(values[figure]["cotenant"], values[figure]["script"])
