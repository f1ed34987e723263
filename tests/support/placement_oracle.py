"""The placement rules in plain Python, against which the kernels are tested."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from cotenant.planning.placement.fragmentation import TENANT_LIMIT, Classes, counted_losses


def fragmentation_by_cause(nodes, state, typical, most_tenants=None):
    """Return the kernel's fragmentation of any state, in thousandths of a GPU by node and cause."""
    models, model_of = nodes.numbered_models()
    available = np.where(state.tenants < (most_tenants or np.inf), state.free_gpu_milli, 0)
    counted = counted_losses(Classes.of(typical, models), model_of, state.free_cpu_milli, available)
    lost = counted / typical.counts.sum()
    lost[:, TENANT_LIMIT] = (state.free_gpu_milli - available).sum(axis=1)
    return lost


@dataclass(frozen=True)
class Node:
    row: int
    model: str
    cpu: int
    memory: int
    free: tuple
    tenants: tuple
    kinds: frozenset = field(default_factory=frozenset)


@dataclass(frozen=True)
class Pod:
    cpu: int
    memory: int
    gpus: int
    milli: int
    spec: str

    @property
    def kind(self):
        return "sharing" if self.gpus == 1 and self.milli < 1000 else self.gpus

    def accepts(self, node):
        return not self.spec or node.model in self.spec.split("|")


class Oracle:
    def __init__(self, nodes, pods, most_tenants=1000):
        columns = (pods.cpu_milli, pods.memory_mib, pods.gpus, pods.gpu_milli)
        self.pods = [*map(Pod, *(column.tolist() for column in columns), pods.gpu_specs)]
        columns = (nodes.cpu_milli.tolist(), nodes.memory_mib.tolist(), nodes.gpus.tolist())
        self.nodes = [
            Node(row, nodes.models[row], cpu, memory, (1000,) * gpus, (0,) * gpus)
            for row, (cpu, memory, gpus) in enumerate(zip(*columns, strict=True))
        ]
        self.most_tenants = most_tenants
        self.cpu_scale = max(128_000, *columns[0])
        self.gpu_scale = max(8, *columns[2]) * 1000
        classes = Counter((pod.cpu, pod.milli, pod.gpus, pod.spec) for pod in self.pods)
        self.typical, self.covered = [], 0
        for key in sorted(classes, key=lambda key: (classes[key], key), reverse=True):
            if self.covered < Fraction(95, 100) * len(self.pods):
                self.typical.append((Pod(key[0], 0, key[2], key[1], key[3]), classes[key]))
                self.covered += classes[key]

    def run(self, policy, random_draws):
        """Return each pod's node or -1, the GPUs taken, and the fragmentation at the end."""
        nodes = [self.nodes[row] for row in random_draws.tie_order]
        node_of, seats = [], []
        draws = zip(random_draws.rows, random_draws.node_draws, random_draws.gpu_draws, strict=True)
        for row, node_draw, gpu_draw in draws:
            pod = self.pods[row]
            feasible = [node for node in nodes if self.can_run(node, pod)]
            if not feasible:
                node_of.append(-1)
                continue
            if policy == "random":
                node = feasible[int(node_draw * len(feasible))]
            else:
                node = max(feasible, key=lambda node: getattr(self, policy)(node, pod))
            gpus = self.gpus_for(policy, node, pod, gpu_draw)
            nodes[nodes.index(node)] = self.seated(node, pod, gpus)
            node_of.append(node.row)
            seats += gpus
        return node_of, seats, float(sum(map(self.fragmentation, nodes)))

    def open(self, node):
        pairs = zip(node.free, node.tenants, strict=True)
        return [free if tenants < self.most_tenants else 0 for free, tenants in pairs]

    def fitting(self, node, pod):
        return [gpu for gpu, free in enumerate(self.open(node)) if free >= pod.milli]

    def can_run(self, node, pod):
        has_room = node.cpu >= pod.cpu and node.memory >= pod.memory
        return has_room and pod.accepts(node) and len(self.fitting(node, pod)) >= pod.gpus

    def tightest(self, node, pod):
        return sorted(self.fitting(node, pod), key=lambda gpu: node.free[gpu])[: pod.gpus]

    def gpus_for(self, policy, node, pod, draw):
        fitting = self.fitting(node, pod)
        if pod.kind == "sharing" and policy == "random":
            return [fitting[int(draw * len(fitting))]]
        if pod.kind == "sharing" and policy == "fgd":
            return [max(fitting, key=lambda gpu: self.descent(node, pod, [gpu]))]
        return self.tightest(node, pod)

    def seated(self, node, pod, gpus):
        return replace(
            node,
            cpu=node.cpu - pod.cpu,
            memory=node.memory - pod.memory,
            free=tuple(free - pod.milli * (gpu in gpus) for gpu, free in enumerate(node.free)),
            tenants=tuple(count + (gpu in gpus) for gpu, count in enumerate(node.tenants)),
            kinds=node.kinds | {pod.kind} if pod.gpus else node.kinds,
        )

    def fragmentation(self, node):
        lost = 0
        for pod, count in self.typical:
            can_use = self.fitting(node, pod) if pod.gpus and self.can_run(node, pod) else []
            lost += count * sum(free for gpu, free in enumerate(node.free) if gpu not in can_use)
        return Fraction(lost, self.covered)

    def descent(self, node, pod, gpus):
        fall = self.fragmentation(node) - self.fragmentation(self.seated(node, pod, gpus))
        return math.floor(100 / (1 + math.exp(-fall / 1000)))

    def fgd(self, node, pod):
        return self.descent(node, pod, self.gpus_for("fgd", node, pod, 0))

    def dotprod(self, node, pod):
        cpu = Fraction(node.cpu * pod.cpu, self.cpu_scale**2)
        gpu = Fraction(sum(self.open(node)) * pod.gpus * pod.milli, self.gpu_scale**2)
        return math.floor(100 * (1 - (cpu + gpu) / 2))

    def bestfit(self, node, pod):
        cpu = Fraction(node.cpu - pod.cpu, self.cpu_scale)
        gpu = Fraction(sum(self.open(node)) - pod.gpus * pod.milli, self.gpu_scale)
        return math.floor(100 * (1 - (cpu + gpu) / 2))

    def clustering(self, node, pod):
        if not pod.gpus:
            return 0
        if pod.kind in node.kinds:
            base = 75 if len(node.kinds) == 1 else 50
        else:
            base = 0 if node.kinds else 25
        return base + 25 * (self.gpu_scale - sum(self.open(node))) // self.gpu_scale

    def packing(self, node, pod):
        if not pod.gpus:
            return 0
        if not any(node.tenants):
            return 33 - len(node.free)
        frees = [node.free[gpu] for gpu in self.tightest(node, pod)]
        return 50 - frees.count(1000) if 1000 in frees else 100 - frees[0] // 100
