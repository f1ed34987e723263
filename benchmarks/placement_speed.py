"""Measures the CPU time of one FGD run, at the trace's size and at ten times that.

Run it with: ./run bench placement-speed [FOLDER]
The baseline is the same kernel with no scores kept, so that each pod scores every node.
The ratio is to that, on the list `default` at ten times its size.
"""

from dataclasses import replace
from functools import partial
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.comparison import alternate, cpu_seconds, print_machine, print_ratio
from benchmarks.placement_trace import trace_folder, trace_scenario
from cotenant.planning.placement import engine
from cotenant.planning.placement.model import Nodes, Pods
from cotenant.planning.placement.scenario import Policy, Scenario, curve_of
from cotenant.reporting.formats import print_table

BASELINE = "default, baseline"


def run_seconds(nodes: Nodes, pods: Pods, times: int, max_scores: int) -> float:
    """Return the CPU seconds of one FGD run, with the nodes and pods repeated `times` times."""
    nodes = Nodes(
        [*nodes.names] * times,
        *(np.tile(column, times) for column in (nodes.cpu_milli, nodes.memory_mib, nodes.gpus)),
        [*nodes.models] * times,
    )
    pods = pods.take(np.tile(np.arange(len(pods)), times))

    def run() -> None:
        scenario = Scenario(nodes, pods)
        curve_of(scenario, scenario.run(Policy("fgd"), 42))

    with patch.object(engine, "MAX_SCORES", max_scores):
        return cpu_seconds(run)


def varied(pods: Pods, steps: int) -> Pods:
    """Return the pods with their requests lowered at random, as if each had been right-sized."""
    less = np.random.default_rng(0).integers(steps, size=len(pods))
    return replace(
        pods,
        cpu_milli=np.maximum(pods.cpu_milli - 7 * less, 0),
        gpu_milli=pods.gpu_milli - less % 10 * (pods.gpu_milli % 1000 > 10),
    )


def main() -> None:
    folder = trace_folder(__doc__)
    default, typed = (trace_scenario(folder, name) for name in ("default", "gpuspec33"))
    lists = {
        "default": default.pods,
        "gpuspec33": typed.pods,
        "default, varied": varied(default.pods, 100),
        "default, more varied": varied(default.pods, 1000),
        BASELINE: default.pods,
    }
    nodes = default.nodes
    kept = dict.fromkeys(lists, engine.MAX_SCORES) | {BASELINE: 0}
    run_seconds(nodes, default.pods, 1, engine.MAX_SCORES)  # Loads the kernel.
    print_machine()
    small, large = (
        alternate(
            {name: partial(run_seconds, nodes, lists[name], times, kept[name]) for name in lists},
            rounds=3,
        )
        for times in (1, 10)
    )
    rows = []
    for name, pods in lists.items():
        one, ten = median(small[name]), median(large[name])
        rows.append([name, int(Scenario(nodes, pods).shape_of.max()) + 1, one, ten, ten / one])
    print_table(["pod list", "shapes", "1,213 nodes, s", "12,130 nodes, s", "growth"], rows, 2)
    print_ratio(large["default"], large[BASELINE])


if __name__ == "__main__":
    main()
