"""Made-up clusters and pod lists."""

import numpy as np

from cotenant.planning.behaviour import Behaviour, FixedShare, Sharing
from cotenant.planning.placement.model import Nodes, Pods

SLICED = Behaviour(
    mode="sliced",
    sharings=[
        Sharing(tenants=2, share_milli=500, slowdown=2.5),
        Sharing(tenants=3, share_milli=333, slowdown=4.0),
    ],
    overhead_milli=30,
)
PROFILED = Behaviour(
    mode="profiled",
    sharings=[
        Sharing(tenants=2, share_milli=500, slowdown=2.0),
        Sharing(tenants=4, share_milli=250, slowdown=5.0),
    ],
    is_capped=True,
    fixed_shares=[
        FixedShare(name="quarter", gives_milli=240, takes_milli=250),
        FixedShare(name="half", gives_milli=480, takes_milli=500),
    ],
)


def nodes_of(*rows):
    """Return nodes from rows of CPU, memory, GPUs and GPU model."""
    *numbers, models = zip(*rows, strict=True)
    return Nodes([f"node-{row}" for row in range(len(rows))], *map(np.array, numbers), models)


def pods_of(*rows):
    """Return pods from rows of CPU, memory, GPUs, the share of each GPU, and accepted models."""
    *numbers, specs = zip(*rows, strict=True)
    return Pods([f"pod-{row}" for row in range(len(rows))], *map(np.array, numbers), specs)


def drawn_cluster(seed, node_count=12):
    """Return random nodes and pods.

    They include nodes with 0 or 16 GPUs, nodes with 192 cores, and pods that share several GPUs.
    """
    generator = np.random.default_rng(seed)

    def any_of(*choices):
        return choices[generator.integers(len(choices))]

    def node():
        gpus = any_of(0, 1, 1, 2, 2, 4, 8, 16 if node_count < 20 else 1)
        return any_of(8, 32, 96, 192) * 1000, any_of(64, 256), gpus, any_of("A", "B", "C")

    def pod():
        gpus = any_of(0, 1, 1, 1, 1, 1, 2, 4)
        milli = any_of(1000, 1000, 500, 250, 100, int(generator.integers(50, 1000))) * (gpus > 0)
        cpu = any_of(0, 4000, 8000, int(generator.integers(20_000)))
        return cpu, any_of(0, 8, 32), gpus, milli, any_of("", "", "", "A", "B|C")

    nodes = nodes_of((64_000, 256, 4, "A"), *(node() for _ in range(node_count - 1)))
    shapes = [pod() for _ in range(14)]
    return nodes, pods_of((1000, 1, 1, 400, ""), *(any_of(*shapes) for _ in range(40)))
