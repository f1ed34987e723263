"""Where a pod may go: its node selector, required node affinity and tolerations."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from cotenant.planning.snapshot.objects import Node, PodSpec, Requirement, Taint, Term, Toleration
from cotenant.planning.snapshot.offers import PRODUCT_LABELS

_TYPE_LABELS = {
    *PRODUCT_LABELS,
    *(f"nvidia.com/gpu.{name}" for name in ("family", "memory", "compute.major", "compute.minor")),
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
}
_ANY_NODE = (Term(),)


class NodeRules(NamedTuple):
    selector: tuple[Requirement, ...]
    # One of them must hold.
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
            tuple(each for each in required.node_selector_terms if each != Term())
            if required
            else _ANY_NODE
        )
        return cls(tuple(selector), terms, spec.tolerations)

    def allow_gpu_type(self, node: Node) -> bool:
        return self._hold(node, _TYPE_LABELS.__contains__)

    def allow(self, node: Node) -> bool:
        barring = (each for each in node.spec.taints if each.effect != "PreferNoSchedule")
        return self._hold(node, lambda _: True) and all(map(self._tolerate, barring))

    def _hold(self, node: Node, counts: Callable[[str], bool]) -> bool:
        labels, fields = node.metadata.labels, {"metadata.name": node.metadata.name}

        def all_hold(requirements: tuple[Requirement, ...], values: Mapping[str, str]) -> bool:
            return all(_holds(each, values) for each in requirements if counts(each.key))

        return all_hold(self.selector, labels) and any(
            all_hold(term.match_expressions, labels) and all_hold(term.match_fields, fields)
            for term in self.terms
        )

    def _tolerate(self, taint: Taint) -> bool:
        return any(
            each.key in ("", taint.key)
            and each.effect in ("", taint.effect)
            and (each.operator == "Exists" or each.value == taint.value)
            for each in self.tolerations
        )


def _holds(requirement: Requirement, values: Mapping[str, str]) -> bool:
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
        case "Gt" | "Lt" as operator, (bound,) if value and _is_whole(value) and _is_whole(bound):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False


def _is_whole(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", text))
