"""Compute how much of a cluster's GPU capacity is stranded (idle but of no use to pods), and why.

`stranded` is the entry point. It checks each GPU pod against each idle device, and names the first
cause that rules the device out. The same check explains why each pending GPU pod fits on no node.
The analysis counts what pods request, not what they use.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.config.devices import ROUNDING
from cotenant.planning.stranded.cluster_state import Host, Snapshot, largest_first
from cotenant.planning.stranded.devices import (
    Device,
    GpuFilter,
    GpuRequest,
    book_requests,
    describe_note,
    whole_gpus,
)
from cotenant.planning.stranded.files import names_of, read_objects
from cotenant.planning.stranded.objects import Node, PodSpec, Requirement, Taint, Term, Toleration
from cotenant.planning.stranded.offers import PRODUCT_LABELS
from cotenant.planning.stranded.pods import Tenant
from cotenant.planning.stranded.vgpu import VGPU_SCHEDULERS, recorded_shares
from cotenant.planning.sweep import Row

_TYPE_LABELS = {
    *PRODUCT_LABELS,
    *(f"nvidia.com/gpu.{name}" for name in ("family", "memory", "compute.major", "compute.minor")),
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
}
_ANY_NODE = (Term(),)

# The causes, in the order in which they are tested. Those that the placement simulator also has are
# named as they are there.
CAUSES = {
    "node_unavailable": "the node is cordoned or not ready",
    "not_offered": "no plugin offers it: unhealthy, or in no MIG instance",
    "gpu_type": "pods ask for other models of GPU",
    "node_rules": "taints, node selectors or affinity keep pods away",
    "other_mode": "pods ask under another mode or MIG profile",
    "tenant_limit": "the GPU may hold no more pods",
    "cpu_short": "the node lacks the CPU",
    "memory_short": "the node lacks the memory",
    "other_short": "the node lacks pod slots, or another resource",
    "too_few_gpus": "the node has room on fewer GPUs than a pod needs",
    "slivers": "what is left of the GPU is less than a pod's share",
}
(
    _UNAVAILABLE,
    _NOT_OFFERED,
    _GPU_TYPE,
    _NODE_RULES,
    _OTHER_MODE,
    _TENANT_LIMIT,
    _CPU_SHORT,
    _MEMORY_SHORT,
    _OTHER_SHORT,
    _TOO_FEW_GPUS,
    _SLIVERS,
    USABLE,
) = range(len(CAUSES) + 1)
# From this cause on, a pod is eligible for the device and lacks only room.
_FIRST_SHORTAGE = _TENANT_LIMIT
Codes = NDArray[np.int64]
Floats = NDArray[np.float64]

PENDING_COLUMNS = ("pod", "asks", "cause", "why", "scheduler_says")
SHARE_COLUMNS = ("pod", "node", "planned_share", "reserved_share")
_NAMES = (*CAUSES, "fits")
# The causes, from the furthest that a node can be from taking the pod to the nearest.
_NEARNESS = (*_NAMES[:5], "gpus_taken", *_NAMES[5:-1], "not_understood", "fits")

# gpus = allocated + idle + unknown. Three amounts are parts of the idle GPUs. `stranded` is what
# the pods that are eligible for a GPU could not use, on average. `unusable` is what none of them
# could use. `fragmentation` is the average over all GPU pods, as in the placement simulator.
AMOUNTS = (
    "gpus",
    "allocated_gpus",
    "idle_gpus",
    "unknown_gpus",
    "stranded_gpus",
    "unusable_gpus",
    "fragmentation_gpus",
    *(f"stranded_{cause}_gpus" for cause in CAUSES),
)
_BY_CAUSE = -len(CAUSES)


class NodeRules(NamedTuple):
    """A pod's rules on where it may run: node selector, required affinity and tolerations."""

    selector: tuple[Requirement, ...]
    # The terms of the required node affinity, of which one must hold.
    terms: tuple[Term, ...]
    tolerations: tuple[Toleration, ...]

    @classmethod
    def of(cls, spec: PodSpec) -> Self:
        selector = (
            Requirement(key, "In", (value,)) for key, value in sorted(spec.node_selector.items())
        )
        affinity = spec.affinity.node_affinity if spec.affinity else None
        required = (
            affinity.required_during_scheduling_ignored_during_execution if affinity else None
        )
        # An empty term matches no node.
        terms = (
            tuple(term for term in required.node_selector_terms if term != Term())
            if required
            else _ANY_NODE
        )
        return cls(tuple(selector), terms, spec.tolerations)

    def allow_gpu_type(self, node: Node) -> bool:
        """Tell whether a node's GPU model labels pass the pod's selector and affinity."""
        return self._match(node, _TYPE_LABELS.__contains__)

    def allow(self, node: Node) -> bool:
        """Tell whether a node passes all the rules, and the pod tolerates its taints."""
        blocking = (taint for taint in node.spec.taints if taint.effect != "PreferNoSchedule")
        return self._match(node, lambda _: True) and all(map(self._tolerate, blocking))

    def _match(self, node: Node, is_tested: Callable[[str], bool]) -> bool:
        """Tell whether a node meets the pod's node selector and required affinity.

        Only requirements whose label or field passes `is_tested` are checked.
        """
        labels, fields = node.metadata.labels, {"metadata.name": node.metadata.name}

        def all_hold(requirements: tuple[Requirement, ...], values: Mapping[str, str]) -> bool:
            return all(
                _holds(requirement, values)
                for requirement in requirements
                if is_tested(requirement.key)
            )

        return all_hold(self.selector, labels) and any(
            all_hold(term.match_expressions, labels) and all_hold(term.match_fields, fields)
            for term in self.terms
        )

    def _tolerate(self, taint: Taint) -> bool:
        return any(
            toleration.key in ("", taint.key)
            and toleration.effect in ("", taint.effect)
            and (toleration.operator == "Exists" or toleration.value == taint.value)
            for toleration in self.tolerations
        )


def _holds(requirement: Requirement, values: Mapping[str, str]) -> bool:
    """Tell whether a node's labels or fields meet one requirement of a selector."""
    value = values.get(requirement.key)
    match requirement.operator, requirement.values:
        case "In", listed:
            return value in listed
        case "NotIn", listed:
            return value not in listed
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case "Gt" | "Lt" as operator, (bound,) if (
            value and _is_integer(value) and _is_integer(bound)
        ):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False


def _is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", text))


class Shape(NamedTuple):
    """A pod's requests and node rules, which decide where it fits. Equal pods are checked once."""

    gpu_requests: tuple[GpuRequest, ...]
    rules: NodeRules
    requests: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, tenant: Tenant) -> Self:
        requests = tuple(sorted(tenant.requests.items()))
        return cls(tenant.gpu_requests, NodeRules.of(tenant.pod.spec), requests)


class _FitChecker:
    """Finds what keeps a pod from each GPU device in the cluster that has capacity left.

    Arrays with an entry per device list those devices node by node.
    """

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        offers = [tuple(host.idle_devices) for host in hosts]
        # Most nodes have the same free devices as some other, so each distinct set is checked once.
        kinds = {offer: number for number, offer in enumerate(dict.fromkeys(offers))}
        self._kinds, self._kind_of = list(kinds), [kinds[offer] for offer in offers]
        self.host_of = np.repeat(np.arange(len(hosts)), [len(offer) for offer in offers])
        # Each node appears once for each of its GPU models, with its index among the nodes.
        self.parts = [(index, part) for index, host in enumerate(hosts) for part in host.by_model()]
        rows = {
            (index, part.model): row for row, (index, part) in reversed([*enumerate(self.parts)])
        }
        self._part_of = np.array(
            [
                rows[i, hosts[i].model_of(device)]
                for i, offer in enumerate(offers)
                for device in offer
            ],
            dtype=np.int64,
        )
        self.left = np.array(
            [device.left for offer in offers for device in offer], dtype=np.float64
        )
        self._by_rules = lru_cache(maxsize=None)(self._check_rules)
        self._by_gpu_requests = lru_cache(maxsize=256)(self._check_gpu_requests)
        self._free = lru_cache(maxsize=None)(self._free_of)

    def lost(self, pods: Floats) -> Floats:
        """Return the stranded GPUs by cause, with a row for each node and GPU model.

        Each device's idle capacity is split among the causes by the fraction of pods that each
        rules out. `pods` has a row per device: the count of pods for each cause, then the count
        that could use it.
        """
        lost = np.zeros((len(self.parts), USABLE))
        with np.errstate(invalid="ignore"):  # With no pods, 0 / 0 gives NaN for unknown.
            shares = pods[:, :USABLE] / pods.sum(axis=1, keepdims=True)
            np.add.at(lost, self._part_of, shares * self.left[:, None])
        offered = np.bincount(self._part_of, self.left, len(self.parts))
        for index, (_, host) in enumerate(self.parts):
            lost[index, _UNAVAILABLE] = 0
            lost[index, _NOT_OFFERED] = max(host.idle - offered[index], 0)
            if not host.takes_pods:
                lost[index] = 0
                lost[index, _UNAVAILABLE] = host.idle
        return lost

    def causes_by_device(self, shape: Shape) -> Codes:
        """Return, for each device, the first cause that keeps a pod from it, or USABLE."""
        return np.minimum(
            self.causes_by_node(shape)[self.host_of], self._by_gpu_requests(shape.gpu_requests)
        )

    def causes_by_node(self, shape: Shape) -> Codes:
        """Return, for each node, the first cause that keeps a pod off it, or USABLE if none does.

        Node rules and resources such as CPU are checked, but not the pod's GPU requests.
        """
        codes = self._by_rules(shape.rules)
        for name, amount in shape.requests:
            cause = {"cpu": _CPU_SHORT, "memory": _MEMORY_SHORT}.get(name, _OTHER_SHORT)
            codes = np.where(self._free(name) < amount, np.minimum(codes, cause), codes)
        return codes

    def _free_of(self, name: str) -> Floats:
        """Return each node's free amount of a resource, in thousandths."""
        # A node that gives no number of pods, such as one written by hand, has no limit on them.
        return np.array(
            [
                host.free[name]
                if name != "pods" or name in host.node.status.allocatable
                else np.inf
                for host in self._hosts
            ],
            dtype=np.float64,
        )

    def _check_rules(self, rules: NodeRules) -> Codes:
        return np.array([_against_rules(host, rules) for host in self._hosts], dtype=np.int64)

    def _check_gpu_requests(self, gpu_requests: tuple[GpuRequest, ...]) -> Codes:
        causes = [_against_devices(devices, gpu_requests) for devices in self._kinds]
        return np.array([code for kind in self._kind_of for code in causes[kind]], dtype=np.int64)


def _against_rules(host: Host, rules: NodeRules) -> int:
    """Return the cause if a node's state, labels or taints keep a pod away, or USABLE."""
    if not host.takes_pods:
        return _UNAVAILABLE
    if rules.allow(host.node):
        return USABLE
    return _NODE_RULES if rules.allow_gpu_type(host.node) else _GPU_TYPE


def _against_devices(devices: Sequence[Device], gpu_requests: Sequence[GpuRequest]) -> list[int]:
    """Return, for each device of one node, why a pod's requests cannot use it, or USABLE."""
    codes = [
        max(_against_device(device, request) for request in gpu_requests) for device in devices
    ]
    usable = codes.count(USABLE)
    if not usable:
        return codes
    fits = (
        usable >= gpu_requests[0].devices
        if len(gpu_requests) == 1
        else book_requests(devices, gpu_requests) is not None
    )
    return codes if fits else [min(code, _TOO_FEW_GPUS) for code in codes]


def _against_device(device: Device, request: GpuRequest) -> int:
    if not device.serves(request):
        return _OTHER_MODE
    if not request.gpu_filter.allows(device):
        return _NODE_RULES if request.gpu_filter.allows_product(device.product) else _GPU_TYPE
    if device.tenants >= device.most_tenants:
        return _TENANT_LIMIT
    return USABLE if device.has_room(request) else _SLIVERS


def _place_planned_pods(snapshot: Snapshot) -> None:
    """Put the pods of Deployments that are not yet applied where they fit, the largest first.

    Equal pods take the nodes that suit them in turn. A pod that fits nowhere stays pending.
    """
    waiting = (x for x in snapshot.tenants if x.pod.is_planned and not (x.node or x.problem))
    planned = [tenant for tenant in waiting if tenant.gpu_requests or tenant.attached]
    candidates: dict[Shape, deque[Host]] = {}
    by_name = {host.name: host for host in snapshot.hosts}
    claimed: dict[str, Host] = {}
    for tenant in sorted(planned, key=largest_first):
        shape, requests = Shape.of(tenant), list(tenant.requests_to_book)
        holders = [claimed[name] for name in tenant.claims if name in claimed]
        if tenant.claimed_node:
            holders = [by_name[tenant.claimed_node]] if tenant.claimed_node in by_name else []
        else:
            requests += [x for name, of in tenant.claims.items() if name not in claimed for x in of]
        is_tied = holders or tenant.claimed_node
        hosts = None if is_tied else candidates.get(shape)
        if hosts is None:
            among = holders[:1] if is_tied else snapshot.hosts
            hosts = deque(host for host in among if _against_rules(host, shape.rules) == USABLE)
            candidates |= {} if is_tied else {shape: hosts}
        while hosts and not hosts[0].admit(tenant, requests):
            hosts.popleft()
        if hosts:
            claimed |= dict.fromkeys(tenant.claims, hosts[0])
            hosts.rotate(-1)
            text = "the pods of Deployments that are not yet applied lie where they first fit"
            snapshot.notes.add("assumed", text, tenant.name)
        elif tenant.attached:  # It requests no GPU, so it is not listed as pending.
            snapshot.notes.add("warning", "no node suits these pods, or has room", tenant.name)
    for name in {tenant.node for tenant in planned if tenant.node and tenant.attached}:
        by_name[name].mark_attached_devices(snapshot.notes)


def size_reader(snapshot: Snapshot) -> Callable[[Tenant], tuple[int, float] | None]:
    """Return a function that gives the number of GPUs that a pod spans, and how much it requests.

    The amount is in GPUs. That function returns None for a pod that no device can serve.
    """
    hosts = {host.name: host for host in snapshot.hosts}
    mixed = {
        host.name for host in snapshot.hosts if host.by_model()[1:] and not host.is_usage_unknown
    }
    sharers = Counter(name for tenant in snapshot.mix for name in tenant.claims)

    @cache
    def part_of(request: GpuRequest, node: str, rules: NodeRules) -> tuple[float, int] | None:
        """Return a request's size in GPUs, and the number of physical GPUs that it spans.

        It is measured on the pod's own node, or else on the first node that could take the pod.
        """
        candidates = (
            [hosts[node]] if node in hosts else [h for h in hosts.values() if rules.allow(h.node)]
        )
        for device in (device for host in candidates for device in host.devices):
            is_served = device.serves(request._replace(compute_mode=""))
            if is_served and request.gpu_filter.allows(device):
                part = max(device.fractions_for(request))
                if part <= 1 + ROUNDING:
                    spanned = request.devices * (device.size == 1)
                    return request.devices * part * device.size, spanned
        return None

    def size_of(tenant: Tenant) -> tuple[int, float] | None:
        gpu_requests = [(request, 1) for request in tenant.direct_requests]
        gpu_requests += [
            (request, sharers[name]) for name, asked in tenant.claims.items() for request in asked
        ]
        total, gpus, rules = 0.0, 1, NodeRules.of(tenant.pod.spec)
        # On a node with mixed GPUs, a share in MiB is a different fraction of each model.
        is_mixed = tenant.node in mixed
        ids = (
            [
                gpu
                for scheduler in VGPU_SCHEDULERS
                for gpu, _ in recorded_shares(tenant.pod, scheduler)
            ]
            if is_mixed
            else []
        )
        for request, claim_sharers in gpu_requests:
            held = request._replace(gpu_filter=GpuFilter(ids=tuple(ids))) if ids else request
            if (found := part_of(held, tenant.node, rules)) is None:
                return None
            total, gpus = total + found[0] / claim_sharers, max(gpus, found[1])
        return max(gpus, whole_gpus(total)), total

    return size_of


def _share_rows(snapshot: Snapshot) -> Iterator[Row]:
    """Yield a row for each pod that states its planned share, with what a scheduler sets aside."""
    size_of = size_reader(snapshot)
    for tenant in snapshot.tenants:
        if tenant.planned_share:
            size = None if tenant.problem else size_of(tenant)
            reserved = round(size[1], 6) if size else None
            values = (tenant.name, tenant.node or None, tenant.planned_share, reserved)
            yield dict(zip(SHARE_COLUMNS, values, strict=True))


def _pending_rows(
    tenants: Sequence[Tenant], hosts: Sequence[Host], fit: _FitChecker
) -> Iterator[Row]:
    """Yield a row for each pending GPU pod that says why it does not fit.

    Each pod is checked as if it were the only pending one.
    """
    mechanisms = [
        {mechanism for device in host.devices for mechanism in device.mechanisms} for host in hosts
    ]

    @cache
    def explain(shape: Shape, claimed_node: str) -> tuple[str, str]:
        causes = _causes_by_node(shape, hosts, mechanisms, fit)
        if claimed_node:
            # The pod's claim holds its GPUs already, so only that node's other resources count.
            names = (_NAMES[code] for code in fit.causes_by_node(shape))
            pairs = zip(hosts, names, strict=True)
            causes = {host.name: name for host, name in pairs if host.name == claimed_node}
        return _summarise_causes(causes)

    for tenant in tenants:
        if tenant.node or tenant.is_terminating or not (tenant.gpu_requests or tenant.problem):
            continue
        if tenant.problem:
            cause, why = "not_understood", tenant.problem
        elif gates := tenant.pod.spec.scheduling_gates:
            cause, why = "gated", f"held back by {', '.join(gate.name for gate in gates)}"
        else:
            cause, why = explain(Shape.of(tenant), tenant.claimed_node)
        scheduler_message = next(
            (condition.message for condition in tenant.pod.status.conditions), ""
        )
        gpu_requests = ", ".join(map(str, tenant.gpu_requests))
        values = (tenant.name, gpu_requests or None, cause, why, scheduler_message or None)
        yield dict(zip(PENDING_COLUMNS, values, strict=True))


def _causes_by_node(
    shape: Shape, hosts: Sequence[Host], mechanisms: Sequence[set[str]], fit: _FitChecker
) -> dict[str, str]:
    """Return, for each node by name, the cause that keeps a pod from it, or `fits`."""
    nearest = np.full(len(hosts), -1)
    np.maximum.at(nearest, fit.host_of, fit.causes_by_device(shape))
    other_mode, asked = (
        _NAMES.index("other_mode"),
        {request.mechanism for request in shape.gpu_requests},
    )
    causes = {}
    for host, offered, by_node, by_device in zip(
        hosts, mechanisms, fit.causes_by_node(shape).tolist(), nearest.tolist(), strict=True
    ):
        if by_node < other_mode:
            causes[host.name] = _NAMES[by_node]
        elif host.is_usage_unknown or (by_device != USABLE and host.unknown):
            causes[host.name] = "not_understood"
        elif not asked <= offered:
            causes[host.name] = "other_mode" if offered else "not_offered"
        else:
            causes[host.name] = "gpus_taken" if by_device in (-1, other_mode) else _NAMES[by_device]
    return causes


def _summarise_causes(causes: dict[str, str]) -> tuple[str, str]:
    """Return the cause on the node that came closest to fitting, and a summary of all nodes."""
    if not causes:
        return "not_offered", "no node has GPUs"
    counts = Counter(causes.values())
    ranked = sorted(counts, key=_NEARNESS.index, reverse=True)
    if ranked[0] == "fits":
        node = next(name for name, cause in causes.items() if cause == "fits")
        return "fits", f"{node} has room: look to queues, quotas, gangs, volumes or pod affinity"
    return ranked[0], ", ".join(f"{cause} on {counts[cause]}" for cause in ranked)


class Stranded(NamedTuple):
    """A cluster's stranded GPUs in total and by cause, model and node, and why pods are pending.

    All values can be written as JSON. The summary, each model and each node has all the keys in
    AMOUNTS.
    """

    summary: Row
    # Rows of cause, meaning, stranded_gpus and pct_of_idle, the largest first.
    causes: list[Row]
    # These two have the most stranded first.
    models: list[Row]
    nodes: list[Row]
    pending: list[Row]
    # Rows of kind, text and names. `describe_note` makes a sentence of one.
    notes: list[Row]
    # The pods of `plan size --deploy`. An answer that was stored without this has none.
    shares: Sequence[Row] = ()

    def as_row(self) -> Row:
        """Return the result as one dict: the summary's keys, plus `causes`, `nodes` and so on."""
        return {**self.summary, **{name: getattr(self, name) for name in self._fields[1:]}}


def stranded(files: Sequence[InputFile]) -> Stranded:
    """Compute how many of a cluster's idle GPUs its own pods could not use, and why.

    `files` are saved kubectl output that together holds the nodes and the pods.
    """
    source = names_of(files)
    snapshot = Snapshot.of(read_objects(files), source)
    require_gpus(snapshot, source)
    _place_planned_pods(snapshot)
    hosts, mix = snapshot.hosts, Counter(map(Shape.of, snapshot.mix))
    fit = _FitChecker(hosts)
    table = _amounts(fit, mix)
    if not mix:
        snapshot.notes.add("warning", "no pod asks for a GPU, so there is no mix to judge by")
    pending = list(_pending_rows(snapshot.tenants, hosts, fit))
    counted = [index for index, host in enumerate(hosts) if host.gpus]
    total = _amounts_by_name(table.sum(axis=0))
    summary = {
        "origin": "simulated",
        "source": source,
        "gpu_nodes": len(counted),
        "uncounted_nodes": len(hosts) - len(counted),
        "gpu_pods": mix.total(),
        "pending_pods": len(pending),
        **total,
        "stranded_pct": _percent(total["stranded_gpus"], total["gpus"]),
    }
    by_model, by_node = defaultdict(list), defaultdict(list)
    for row, (index, part) in enumerate(fit.parts):
        if part.gpus:
            by_model[part.model or None].append(row)
            by_node[index].append(row)
    models = [
        {"model": model, "gpu_nodes": len(rows), **_amounts_by_name(table[rows].sum(axis=0))}
        for model, rows in by_model.items()
    ]
    nodes = [_node_row(hosts[index], table[by_node[index]].sum(axis=0)) for index in counted]
    return Stranded(
        summary,
        _worst_first(_cause_rows(total)),
        _worst_first(models),
        _worst_first(nodes),
        pending,
        snapshot.notes.rows(),
        list(_share_rows(snapshot)),
    )


def require_gpus(snapshot: Snapshot, source: str) -> None:
    """Raise InputError, with what was not understood, if no node has GPUs that can be counted."""
    if not any(host.gpus for host in snapshot.hosts):
        notes = (
            describe_note(row) for row in snapshot.notes.rows() if row["kind"] == "not_understood"
        )
        raise InputError(" ".join([f"{source}: no node has GPUs that can be counted.", *notes]))


def _amounts(fit: _FitChecker, mix: Counter[Shape]) -> Floats:
    """Return the allocated, idle, stranded and other GPU totals for each node and GPU model.

    The columns are those of AMOUNTS, with NaN where unknown. `mix` counts the GPU pods by their
    requests.
    """
    pods, devices = np.zeros((len(fit.left), USABLE + 1)), np.arange(len(fit.left))
    # Sorting puts equal requests together, since the cache of their results is small.
    for shape, count in sorted(mix.items(), key=lambda item: hash(item[0].gpu_requests)):
        pods[devices, fit.causes_by_device(shape)] += count
    # Only eligible pods count for a device. Otherwise a cluster with a pool for each kind of work
    # would be stranded even while empty.
    eligible = pods.copy()
    eligible[pods[:, _FIRST_SHORTAGE:].any(axis=1), :_FIRST_SHORTAGE] = 0
    lost, over_all = (fit.lost(item) for item in (eligible, pods))
    unusable = fit.lost(np.where(pods[:, USABLE:] > 0, np.eye(USABLE + 1)[USABLE], pods))
    held = np.array([[host.gpus, host.allocated, host.idle, host.unknown] for _, host in fit.parts])
    totals = (item.sum(axis=1) for item in (lost, unusable, over_all))
    return np.column_stack([held, *totals, lost])


def _amounts_by_name(amounts: Floats) -> Row:
    """Turn a row of amounts into a dict with the keys of AMOUNTS, with None for NaN."""
    values = (None if np.isnan(amount) else round(float(amount), 6) + 0.0 for amount in amounts)
    return dict(zip(AMOUNTS, values, strict=True)) | {"gpus": int(amounts[0])}


def _node_row(host: Host, amounts: Floats) -> Row:
    by_cause = np.nan_to_num(amounts[_BY_CAUSE:]).round(6)
    return {
        "node": host.name,
        "model": " + ".join(part.model for part in host.by_model() if part.model) or None,
        "mode": host.mode,
        "state": host.state,
        "main_cause": list(CAUSES)[by_cause.argmax()] if by_cause.any() else None,
        **_amounts_by_name(amounts),
    }


def _cause_rows(total: Row) -> list[Row]:
    return [
        {
            "cause": cause,
            "meaning": meaning,
            "stranded_gpus": total[f"stranded_{cause}_gpus"],
            "pct_of_idle": _percent(total[f"stranded_{cause}_gpus"], total["idle_gpus"]),
        }
        for cause, meaning in CAUSES.items()
    ]


def _worst_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -(row["stranded_gpus"] or 0))


def _percent(part: float | None, whole: float) -> float | None:
    return None if part is None or not whole else round(100 * part / whole, 4)
