"""The kinds of GPU node that people have, as settings of the stand-in node."""

from dataclasses import dataclass, field, replace
from typing import Literal

from tests.gpu.daemon_sets import DEPLOY_TOOLKIT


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
    # Whether NVIDIA's plugin was given a ConfigMap, which it lacks by default.
    has_plugin_configs: bool = True
    # False in a pass-through virtual machine, where a change of MIG mode needs a reboot.
    can_reset_gpus: bool = True
    # The MIG manager's WITH_REBOOT.
    mig_manager_reboots: bool = False
    dra_feature_gates: tuple[str, ...] = ("MPSSupport", "TimeSlicingSettings")
    volcano_memory_factor: int = 2
    # Labels that the node has from the start.
    labels: dict[str, str] = field(default_factory=dict)
    # Its NoSchedule taints, as keys with their values.
    taints: dict[str, str] = field(default_factory=dict)
    # KAI Scheduler with GPU Fractioning.
    has_kai: bool = True

    # How NVIDIA's container toolkit is set up. `plain` obeys NVIDIA_VISIBLE_DEVICES, `hardened`
    # obeys it only with SYS_ADMIN, `cdi` is the Operator's default, and `nri` has no runtime of
    # its own. None where there is no toolkit.
    toolkit: Literal["plain", "hardened", "cdi", "nri"] | None = "plain"
    # Whether NVIDIA's runtime is behind the RuntimeClass `nvidia`, or is every pod's default.
    runtime: Literal["class", "default"] | None = "class"
    # The namespaces to which the toolkit's NRI plugin gives its management device.
    nri_namespaces: tuple[str, ...] = ("gpu-operator",)
    # The values devicePlugin.deviceListStrategy and .runtimeClassName of HAMi's chart.
    hami_device_list: Literal["envvar", "cdi-annotations"] = "envvar"
    hami_runtime_class: str | None = "nvidia"
    # OpenShift's security context constraints.
    has_scc: bool = False


# This is a lab with every stack installed, on which every mode can run.
EVERY_STACK = Profile("every-stack")

# The GPU Operator with its chart's defaults, and HAMi's chart beside it with the values that
# HAMi's docs give for CDI. The node lacks HAMi's label, so NVIDIA's plugin has it.
OPERATOR = Profile(
    "operator",
    mig_strategy="single",
    stacks=("hami",),
    has_plugin_configs=False,
    labels={DEPLOY_TOOLKIT: "true"},
    has_kai=False,
    toolkit="cdi",
    hami_device_list="cdi-annotations",
)
# This follows HAMi's docs: the Operator's plugin is disabled, and HAMi's has the node.
OPERATOR_HAMI = replace(
    OPERATOR, name="operator-hami", plugin=None, labels=OPERATOR.labels | {"gpu": "on"}
)
# HAMi's chart with its own defaults, which pass bare UUIDs that the Operator's CDI cannot resolve.
OPERATOR_HAMI_DEFAULTS = replace(
    OPERATOR, name="operator-hami-defaults", hami_device_list="envvar", hami_runtime_class=None
)
# The Operator with cdi.nriPluginEnabled, and our namespace in NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
OPERATOR_NRI = replace(
    OPERATOR,
    name="operator-nri",
    stacks=(),
    toolkit="nri",
    runtime=None,
    nri_namespaces=("gpu-operator", "cotenant"),
)
# The Operator's GPUCluster, which installs the DRA driver and neither a toolkit nor a plugin.
OPERATOR_DRA = Profile(
    "operator-dra",
    plugin=None,
    has_feature_discovery=False,
    has_mig_manager=False,
    mig_strategy="none",
    stacks=("dra",),
    labels={"nvidia.com/gpu.deploy.dra-driver": "true", "nvidia.com/dra-kubelet-plugin": "true"},
    has_kai=False,
    toolkit=None,
    runtime=None,
)
OPENSHIFT = replace(
    OPERATOR,
    name="openshift",
    stacks=(),
    labels=OPERATOR.labels | {"node.openshift.io/os_id": "rhcos"},
    has_scc=True,
)

# NVIDIA's plugin from its Helm chart, on a host whose default runtime is NVIDIA's.
HELM = Profile(
    "helm",
    plugin="helm",
    has_operator=False,
    has_feature_discovery=False,
    has_mig_manager=False,
    mig_strategy="none",
    stacks=(),
    has_plugin_configs=False,
    has_kai=False,
    runtime="default",
)
EKS = replace(
    HELM,
    name="eks",
    labels={"eks.amazonaws.com/nodegroup": "gpus"},
    taints={"nvidia.com/gpu": "true"},
)
BOTTLEROCKET = replace(
    EKS,
    name="bottlerocket",
    plugin="host",
    labels=EKS.labels | {"bottlerocket.aws/updater-interface-version": "2.0.0"},
    toolkit="hardened",
)
GKE = replace(
    HELM,
    name="gke",
    plugin="gke",
    labels={
        "cloud.google.com/gke-nodepool": "gpus",
        "cloud.google.com/gke-accelerator": "nvidia-tesla-a100",
    },
    taints={"nvidia.com/gpu": "present"},
    toolkit=None,
    runtime=None,
)
AKS = replace(
    HELM,
    name="aks",
    labels={"kubernetes.azure.com/cluster": "MC_lab", "kubernetes.azure.com/accelerator": "nvidia"},
    taints={"sku": "gpu"},
)
K3S = replace(HELM, name="k3s", labels={"node.kubernetes.io/instance-type": "k3s"}, runtime="class")

PLATFORMS = {
    each.name: each
    for each in (
        OPERATOR,
        OPERATOR_HAMI,
        OPERATOR_HAMI_DEFAULTS,
        OPERATOR_NRI,
        OPERATOR_DRA,
        OPENSHIFT,
        HELM,
        EKS,
        BOTTLEROCKET,
        GKE,
        AKS,
        K3S,
    )
}
