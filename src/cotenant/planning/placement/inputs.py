"""Reads a sweep's nodes and pod lists.

What is refused, or pointed out, before any pod is placed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile, Table
from cotenant.planning.behaviour import WHOLE
from cotenant.planning.placement import replay
from cotenant.planning.placement.engine import shapes_kept
from cotenant.planning.placement.model import (
    MAX_GPUS_PER_NODE,
    MAX_NODES,
    MAX_PODS,
    TARGET_PCT,
    Ints,
    Nodes,
    Pods,
    accepted_models,
    expected_arrivals,
)
from cotenant.planning.placement.scenario import Scenario
from cotenant.planning.stranded.files import is_snapshot

_NODE_COLUMNS = {
    "sn": ("name", "node", "node_name"),
    "cpu_milli": (),
    "memory_mib": (),
    "gpu": ("gpus", "num_gpu", "gpu_count"),
    "model": ("gpu_model", "gpu_type"),
}
_POD_COLUMNS = {
    "name": ("pod", "pod_name"),
    "cpu_milli": (),
    "memory_mib": (),
    "num_gpu": ("num_gpus", "gpus", "gpu_count"),
    "gpu_milli": (),
    "gpu_spec": ("gpu_model", "gpu_type"),
}
# A million cores, or a thousand TiB.
_LARGEST = 10**9


class PodList(NamedTuple):
    source: str
    pods: Pods
    # Given a pod's row, the column at fault and a sentence, says where the pod is written.
    locate: Callable[[int, str, str], str]
    notes: Sequence[str] = ()


def read_inputs(nodes: InputFile, pods: Sequence[InputFile]) -> tuple[Nodes, list[PodList]]:
    """Each is a table, or what kubectl printed."""
    if is_snapshot(nodes):
        cluster = replay.simulated_nodes(replay.snapshot_of_nodes(nodes, pods), nodes.name)
    else:
        cluster = read_nodes(nodes)
    return cluster, [
        _own_pods(file, nodes, cluster) if is_snapshot(file) else read_pods(file) for file in pods
    ]


def _own_pods(file: InputFile, nodes: InputFile, cluster: Nodes) -> PodList:
    snapshot = replay.snapshot_of_pods(nodes, file)
    pods, notes = replay.simulated_pods(snapshot, cluster, file.name)
    return PodList(
        file.name, pods, lambda row, _, why: f"{file.name}, Pod {pods.names[row]}: {why}", notes
    )


def read_nodes(file: InputFile) -> Nodes:
    table = Table(file, _NODE_COLUMNS, ("cpu_milli", "memory_mib", "gpu"), MAX_NODES)
    names, seen = table.texts("sn"), set()
    for row, name in enumerate(names):
        if name and name in seen:
            raise table.refusal(row, "sn", f"the node {name!r:.80} is listed twice")
        seen.add(name)
    return Nodes(
        names,
        _counts(table, "cpu_milli"),
        _counts(table, "memory_mib"),
        _counts(table, "gpu", MAX_GPUS_PER_NODE),
        table.texts("model"),
    )


def read_pods(file: InputFile) -> PodList:
    table = Table(file, _POD_COLUMNS, ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"), MAX_PODS)
    gpus = _counts(table, "num_gpu", MAX_GPUS_PER_NODE)
    shares = table.numbers("gpu_milli", most=WHOLE, whole=True, default=0).astype(np.int64)
    for row in np.flatnonzero((gpus > 0) & (shares == 0))[:1]:
        why = f"a pod with GPUs needs its share of each, from 1 to {WHOLE} (a whole one)"
        raise table.refusal(int(row), "gpu_milli", why)
    for row in np.flatnonzero((gpus == 0) & (shares % WHOLE > 0))[:1]:
        why = f"it is 0, yet the pod asks for a share of {shares[row]}; a pod that shares has 1"
        raise table.refusal(int(row), "num_gpu", why)
    pods = Pods(
        table.texts("name"),
        _counts(table, "cpu_milli"),
        _counts(table, "memory_mib"),
        gpus,
        np.where(gpus > 0, shares, 0),
        table.texts("gpu_spec"),
    )
    return PodList(file.name, pods, lambda row, column, why: str(table.refusal(row, column, why)))


def _counts(table: Table, name: str, most: int = _LARGEST) -> Ints:
    return table.numbers(name, most=most, whole=True).astype(np.int64)


MAX_MODELS = 100
MAX_ARRIVALS = 2_000_000
MAX_CLASSES = 20_000
MAX_CASES = 5_000
# In steps of `estimate_effort`, of which a core does some 50 million a second or more.
MAX_RUN_EFFORT = 10**10
MAX_SWEEP_EFFORT = 10**12
_MOST_NAMED = 5
_LACKS = (
    ("gpu_spec", "no node has such a GPU model"),
    ("num_gpu", "no node that it accepts has so many GPUs"),
    ("cpu_milli", "no node with the GPUs that it needs has so much CPU"),
    ("memory_mib", "no node with the GPUs and CPU that it needs has so much memory"),
)


def check_nodes(nodes: Nodes, source: str) -> None:
    if not nodes.capacity_milli:
        raise InputError(f"{source}: no node has a GPU")
    if (models := len(set(nodes.models))) > MAX_MODELS:
        raise InputError(f"{source}: {models} GPU models are past the limit of {MAX_MODELS}")


def check_pods(nodes: Nodes, listed: PodList) -> list[str]:
    """Returns what the user should know of pods that fit no node even while it is empty."""
    pods = listed.pods
    if not pods.gpus.any():
        raise InputError(
            f"{listed.source}: no pod asks for a GPU, so the demand never reaches the capacity"
        )
    if (arrivals := expected_arrivals(pods, nodes.capacity_milli)) > MAX_ARRIVALS:
        raise InputError(
            f"{listed.source}: its pods ask for so little GPU that {arrivals:,.0f} would have to "
            f"arrive to reach {TARGET_PCT}% of the capacity; the limit is {MAX_ARRIVALS:,}"
        )
    lacks = _lacks(nodes, listed)
    rows = [row for row, lack in enumerate(lacks) if lack]
    notes = [listed.locate(row, *lack) for row in rows[:_MOST_NAMED] if (lack := lacks[row])]
    lost, demand = int(pods.demand_milli[rows].sum()), int(pods.demand_milli.sum())
    if lost == demand:
        raise InputError(f"{notes[0]}; no GPU pod of this list fits any node")
    if rows:
        notes.append(
            f"{listed.source}: {len(rows)} of {len(pods)} pods, with {100 * lost / demand:.2g}% of "
            "the GPU demand, can never be placed. They count as arrived, and are dropped."
        )
    return notes


def _lacks(nodes: Nodes, listed: PodList) -> list[tuple[str, str] | None]:
    """By pod: the column at fault and why, if no node could ever hold it."""
    pods, (models, model_of) = listed.pods, nodes.numbered_models()
    builds = np.unique(
        np.column_stack([model_of, nodes.gpus, nodes.cpu_milli, nodes.memory_mib]), axis=0
    )
    asks = np.column_stack([pods.gpus, pods.cpu_milli, pods.memory_mib])
    is_accepted = accepted_models(pods.gpu_specs, models)
    met, waiting = np.zeros(len(pods), np.int64), np.arange(len(pods))
    # The largest builds come first, and leave few pods to try on the others.
    for build in builds[np.lexsort(-builds.T[[0, 3, 2, 1]])]:
        tests = np.column_stack([is_accepted[waiting, build[0]], asks[waiting] <= build[1:]])
        met[waiting] = np.maximum(met[waiting], tests.cumprod(axis=1).sum(axis=1))
        waiting = waiting[met[waiting] < len(_LACKS)]
    return [(*_LACKS, None)[count] for count in met.tolist()]


def estimate_effort(scenario: Scenario, source: str) -> float:
    """At most how often one run looks at a node or a class. Too much is refused."""
    nodes, classes = len(scenario.nodes), len(scenario.typical.counts)
    arrivals = expected_arrivals(scenario.pods, scenario.nodes.capacity_milli)
    comings = np.bincount(scenario.shape_of) * arrivals / len(scenario.pods)
    looks, kept = comings * nodes, shapes_kept(nodes)
    looks[:kept] = np.minimum(looks[:kept], nodes + arrivals)
    effort = float(looks.sum()) + (nodes + arrivals) * classes
    if classes > MAX_CLASSES or effort > MAX_RUN_EFFORT:
        raise InputError(
            f"{source}: {len(comings):,} different requests are too many to simulate on "
            f"{nodes:,} nodes; round cpu_milli and memory_mib, so that more pods are alike"
        )
    return effort
