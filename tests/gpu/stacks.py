"""How each sharing stack reads a pod: what it books on a GPU, and what the pod then gets.

These rules come from the stacks' own documentation. They use nothing of cotenant's.
"""

from dataclasses import dataclass, field, replace

from kubernetes.utils import parse_quantity

from tests.gpu import hardware
from tests.gpu.gpu_operator import HAMI_SPLITS, VOLCANO_SPLITS
from tests.gpu.hardware import Grant, MpsLimits, RefusedError, mebibytes
from tests.gpu.installed import DRA_DRIVER

KAI, VOLCANO, HAMI = "kai-scheduler", "volcano", "hami-scheduler"

_GPU = "nvidia.com/gpu"
_KAI_HAMI_MIB = 40140  # Half of it is the 20070 MiB that was seen on this card.


@dataclass(frozen=True)
class Demand:
    grant: Grant = field(default_factory=Grant)
    # Fractions of one GPU by resource name. A GPU's bookings of one name cannot add up to more than
    # 1.
    bookings: dict[str, float] = field(default_factory=dict)
    count: int = 1
    pins: tuple[str, ...] | None = None


class Pod:
    def __init__(self, manifest):
        self.metadata, self.spec = manifest["metadata"], manifest["spec"]
        self.annotations = self.metadata.get("annotations", {})
        self.container = self.spec["containers"][0]
        self.env = {each["name"]: each.get("value") for each in self.container.get("env", [])}
        limits = self.container.get("resources", {}).get("limits", {})
        self.limits = {name: int(parse_quantity(amount)) for name, amount in limits.items()}
        self.generated_claims = manifest["status"].get("resourceClaimStatuses", [])
        self.conditions = manifest["status"].get("conditions", [])
        self.uid = self.metadata["uid"]
        self.scheduler = self.spec["schedulerName"]
        security = self.container.get("securityContext", {})
        self.is_privileged = bool(security.get("privileged"))
        added = security.get("capabilities", {}).get("add", [])
        self.has_sys_admin = self.is_privileged or "SYS_ADMIN" in added
        mounted = {each["name"] for each in self.container.get("volumeMounts", [])}
        self.host_paths = [
            each["hostPath"]["path"]
            for each in self.spec.get("volumes", [])
            if "hostPath" in each and each["name"] in mounted
        ]

    def pins(self, annotation):
        listing = self.annotations.get(annotation)
        return tuple(listing.split(",")) if listing else None


class Stacks:
    def __init__(self, cluster, operator, driver, runtime, profile):
        self._cluster, self._operator, self._driver = cluster, operator, driver
        self._runtime, self._profile, self._uuids = runtime, profile, driver.uuids
        self.kai_hami_core = False

    @property
    def _card(self):
        return self._driver.card

    def demand_of(self, pod):
        rules = [self._dra, self._kai, self._volcano, self._gpushare, self._hami, self._stock]
        demand = next(filter(None, (rule(pod) for rule in rules)), None)
        # The pod's own variable replaces the one that a plugin injects.
        if names := self._runtime.attached(pod):
            demand = self._named(demand or Demand(), names)
        if demand is None:
            raise RefusedError(
                "The pod has no GPU resource, claim or fraction, and asks for none in a way that "
                f"the runtime of the platform {self._profile.name} obeys"
            )
        chosen = self._instances().get(pod.env.get("CUDA_VISIBLE_DEVICES"))
        return replace(demand, grant=chosen[1]) if chosen and demand.count > 1 else demand

    def _named(self, demand, names):
        if len(names) == 1 and (instance := self._instances().get(names[0])):
            return Demand(instance[1], pins=(instance[0],))
        listing = ",".join(self._uuids if names == ["all"] else names)
        if not (pins := hardware.select_devices(listing, self._uuids)):
            raise RefusedError(f"{listing} names no device of this node")
        return replace(demand, count=len(pins), pins=pins)

    def _instances(self):
        """Return each MIG instance's GPU and grant, by its UUID."""
        if not (profile := self._driver.mig_profile):
            return {}
        grant = _instance_demand(self._card, profile).grant
        return {
            hardware.mig_uuid(gpu, profile, index): (gpu, replace(grant, mig_index=index))
            for gpu in self._uuids
            for index in range(self._card.mig_profiles[profile].per_gpu)
        }

    def _passes_bare_names(self, pod, plugin):
        self._runtime.require_bare_names(pod, plugin, self._uuids[0])

    def _plugin(self, name):
        if name not in self._operator.running:
            raise RefusedError(f"The {name} plugin is not running")
        return self._operator.running[name]

    def _stock(self, pod):
        for profile in self._card.mig_profiles:
            if pod.limits.get(f"nvidia.com/mig-{profile}"):
                return _instance_demand(self._card, profile)
        if not (count := pod.limits.get(_GPU)):
            return None
        strategy, replicas, mig_profile = self._plugin("nvidia")
        if self._profile.plugin == "helm":
            self._passes_bare_names(pod, "NVIDIA's plugin")
        if mig_profile and self._profile.mig_strategy == "single":
            return _instance_demand(self._card, mig_profile)
        if strategy == "none":
            return Demand(bookings={"device": 1}, count=count)
        grant = Grant(booked_mib=self._card.usable_mib // replicas)
        if strategy == "mps":
            if count > 1:
                raise RefusedError("Under MPS, the plugin gives at most one nvidia.com/gpu")
            if any(m["mountPath"] == "/dev/shm" for m in pod.container.get("volumeMounts", [])):
                reason = "The pod's /dev/shm hides that of the plugin's MPS daemon"
                raise RefusedError(reason, hardware.MPS_CONNECTION_FAILED)
            grant = replace(
                grant, mps=MpsLimits(100 // replicas, self._card.memory_mib // replicas)
            )
        return Demand(grant, {"device": count / replicas})

    def _hami(self, pod):
        running = self._operator.running
        if not pod.limits.get(_GPU) or "hami" not in running or "nvidia" in running:
            return None
        if pod.is_privileged:
            raise RefusedError("HAMi does not serve privileged containers")
        if pod.metadata.get("labels", {}).get("hami.io/webhook") == "ignore":
            raise RefusedError("The pod has opted out of HAMi's scheduler")
        if self._profile.hami_device_list == "envvar":
            self._passes_bare_names(pod, "HAMi's plugin")
        by_percentage = (
            self._card.memory_mib * pod.limits.get("nvidia.com/gpumem-percentage", 100) // 100
        )
        return _hami_core(
            self._card,
            pod.limits.get("nvidia.com/gpumem", by_percentage),
            pod.limits.get("nvidia.com/gpucores", 0),
            HAMI_SPLITS,
            count=pod.limits[_GPU],
            pins=pod.pins("nvidia.com/use-gpuuuid"),
        )

    def _volcano(self, pod):
        if not (count := pod.limits.get("volcano.sh/vgpu-number")):
            return None
        self._plugin("volcano")
        self._passes_bare_names(pod, "Volcano's plugin")
        if pod.scheduler != VOLCANO:
            raise RefusedError("Only Volcano's scheduler assigns a vGPU")
        if pod.annotations.get("volcano.sh/vgpu-mode", "hami-core") != "hami-core":
            raise RefusedError("The node's vGPU mode is hami-core")
        factor = self._profile.volcano_memory_factor
        units = pod.limits.get("volcano.sh/vgpu-memory", self._card.memory_mib // factor)
        return _hami_core(
            self._card,
            units * factor,
            pod.limits.get("volcano.sh/vgpu-cores", 0),
            VOLCANO_SPLITS,
            count=count,
            pins=pod.pins("volcano.sh/vgpu-use-gpuuuid"),
        )

    def _gpushare(self, pod):
        if not (memory_mib := pod.limits.get("aliyun.com/gpu-mem", 0) * 1024):
            return None
        self._plugin("gpushare")
        self._passes_bare_names(pod, "gpushare's plugin")
        return Demand(Grant(booked_mib=memory_mib), {"memory": memory_mib / self._card.memory_mib})

    def _kai(self, pod):
        if pod.scheduler != KAI or (fraction := _kai_fraction(self._card, pod)) is None:
            return None
        if _GPU in pod.limits:
            raise RefusedError("KAI refuses a fraction together with nvidia.com/gpu")
        if not 0 < fraction < 1:
            raise RefusedError("A KAI fraction must be strictly between 0 and 1")
        self._plugin("nvidia")  # KAI's reservation pod asks it for the whole GPU.
        grant = Grant(booked_mib=int(self._card.memory_mib * fraction))
        mode = pod.annotations.get(f"nvidia.com/container.{pod.container['name']}.gpu-compute.mode")
        if mode:
            if mode not in ("sm-sharing", "time-slicing") or not self._runtime.is_nvidias(pod):
                raise RefusedError(
                    "GPU Fractioning needs a known mode and the runtime class nvidia"
                )
            # Under time-slicing its MPS daemon only counts memory, and contexts are ordinary.
            mps = MpsLimits() if mode == "sm-sharing" else None
            grant = replace(grant, cap_mib=grant.booked_mib, mps=mps)
        elif self.kai_hami_core:
            grant = replace(grant, cap_mib=int(_KAI_HAMI_MIB * fraction), hami=True)
        return Demand(grant, {"device": fraction})

    def _dra(self, pod):
        used = {each["name"] for each in pod.container.get("resources", {}).get("claims", [])}
        names = [
            each.get("resourceClaimName")
            for each in [*pod.spec.get("resourceClaims", []), *pod.generated_claims]
            if each["name"] in used and "resourceClaimName" in each
        ]
        if not names:
            return None
        claims = f"/apis/resource.k8s.io/v1/namespaces/{pod.metadata['namespace']}/resourceclaims"
        claim = self._cluster.get(f"{claims}/{names[0]}") or {}
        if not (allocation := claim.get("status", {}).get("allocation")):
            raise RefusedError(f"The claim {names[0]} is not allocated")
        devices = allocation["devices"]
        pins = tuple(self._uuids[int(each["device"][4:])] for each in devices["results"])
        configs = [each["opaque"] for each in devices.get("config", [])]
        ours = [each["parameters"] for each in configs if each["driver"] == DRA_DRIVER]
        return Demand(Grant(mps=_dra_mps(ours[-1]) if ours else None), count=len(pins), pins=pins)


def _instance_demand(card, profile):
    layout = card.mig_profiles[profile]
    grant = Grant(cap_mib=layout.memory_mib, mig_profile=profile)
    return Demand(grant, {"device": 1 / layout.per_gpu})


def _hami_core(card, memory_mib, cores_pct, splits, **placement):
    grant = Grant(cap_mib=memory_mib, booked_mib=memory_mib, hami=True, core_limit_pct=cores_pct)
    bookings = {
        "splits": 1 / splits,
        "memory": memory_mib / card.memory_mib,
        "cores": cores_pct / 100,
    }
    return Demand(grant, bookings, **placement)


def _kai_fraction(card, pod):
    request = f"nvidia.com/container.{pod.container['name']}.gpu-memory.request"
    readers = {
        "gpu-fraction": float,
        "gpu-memory": lambda text: int(text) / card.memory_mib,
        request: lambda text: mebibytes(text) / card.memory_mib,
    }
    try:
        given = [name for name in readers if name in pod.annotations]
        return readers[given[0]](pod.annotations[given[0]]) if given else None
    except ValueError as error:
        raise RefusedError(f"KAI cannot read the pod's share: {error}") from error


def _dra_mps(parameters):
    """Return the MPS limits of a GpuConfig. Like the real driver, refuse unknown fields."""
    match parameters:
        case {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **rest}:
            sharing = rest.pop("sharing", {"strategy": "TimeSlicing"})
        case _:
            raise RefusedError(f"Not a GpuConfig: {parameters}")
    unknown = dict(sharing)
    strategy, limits = unknown.pop("strategy", None), None
    config = dict(unknown.pop("mpsConfig" if strategy == "MPS" else "timeSlicingConfig", {}))
    if strategy == "MPS":
        size = config.pop("defaultPinnedDeviceMemoryLimit", None)
        thread_pct = config.pop("defaultActiveThreadPercentage", 100)
        is_valid = isinstance(thread_pct, int)
        limits = MpsLimits(thread_pct, size and int(parse_quantity(size)) // 2**20)
    else:
        interval = config.pop("interval", "Default")
        is_valid = strategy == "TimeSlicing" and interval in ("Default", "Short", "Medium", "Long")
    if rest or unknown or config or not is_valid:
        raise RefusedError(f"The DRA driver refuses this GpuConfig: {parameters}")
    return limits
