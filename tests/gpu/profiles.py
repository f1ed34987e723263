"""The kinds of GPU node that people have, as settings of the stand-in node."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Profile:
    name: str
    # Who runs NVIDIA's device plugin: the GPU Operator, its own Helm chart, GKE (whose plugin is
    # Google's), or the host itself, as a service with no pod. None where there is no such plugin.
    plugin: Literal["operator", "helm", "gke", "host"] | None = "operator"
    # The Operator puts its deploy labels on the node even when its device plugin is disabled.
    has_operator: bool = True
    has_feature_discovery: bool = True
    has_mig_manager: bool = True
    mig_strategy: Literal["none", "single", "mixed"] = "mixed"
    # The other stacks whose DaemonSets are installed, each waiting for its own node label.
    stacks: tuple[str, ...] = ("hami", "gpushare", "volcano", "dra")
    # Labels that the node has from the start.
    labels: dict[str, str] = field(default_factory=dict)


# A lab with every stack installed, on which every mode can run.
EVERY_STACK = Profile("every-stack")
