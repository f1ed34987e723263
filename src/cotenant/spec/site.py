"""A site: where a run happens."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from cotenant.errors import InputError
from cotenant.spec.devices import Device
from cotenant.spec.params import Faults
from cotenant.spec.platforms import GpuAccess, Platform
from cotenant.spec.power_site import SitePower
from cotenant.spec.probe_site import SiteProbes
from cotenant.spec.templates import Capability, Location, ObjectName, Runtime, Template, Volume
from cotenant.spec.validation import Model, canonical

EMBEDDED_SITE = "embedded"
EMBEDDED_GPU_SITE = "embedded-gpu"
EXAMPLE_SITE = "example"
EXAMPLE_SITES = {"cpu": EXAMPLE_SITE, "gpu": "example-gpu"}
# The connection that `up --kubeconfig` and Compose make.
CLUSTER_CONN_ID = "cotenant_cluster"
SITE_CONN_PREFIX = "cotenant_site_"
NVIDIA_PLUGIN = "nvidia"
# What a site that chooses its node by labels has in place of a name, until a run starts.
UNCHOSEN_NODE = "not-yet-chosen"

NodeSetting = Literal["plugin", "plugin_config", "mig_layout", "reboot"]
Role = Literal["tenant", "load", "collector"]


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('YAML reads on, off, true and false as switches; put it in quotes: "on"')
    return value


LabelValue = Annotated[
    str, Field(pattern=r"^(\w([\w.-]*\w)?)?$", max_length=63), BeforeValidator(_refuse_boolean)
]
Labels = dict[Annotated[str, Field(pattern=r"^([a-z0-9.-]+/)?\w([\w.-]*\w)?$")], LabelValue]


class RuntimeOverride(Model):
    image: str | None = None
    program: str | None = None
    # For an engine: the oldest release of NVIDIA's driver on which this image runs.
    min_driver: NonNegativeInt | None = None


class ModelFiles(Model):
    """A copy of a hub's model on the node, inside one of the site's `host_paths`."""

    revision: str | None = None
    model: Location
    tokenizer: Location
    # Where `model` is a GGUF file: a folder with the hub's own files, for the other engines.
    safetensors: Location | None = None


class Toleration(Model):
    key: str | None = None
    operator: Literal["Exists", "Equal"] = "Equal"
    value: LabelValue | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None

    def tolerates(self, taint: dict[str, Any]) -> bool:
        return (
            self.key in (None, taint["key"])
            and self.effect in (None, taint["effect"])
            and (self.operator == "Exists" or (self.value or "") == taint.get("value", ""))
        )


class Hub(Model):
    """How pods get a model that a workload names by its hub name."""

    cache: Volume | None = None
    token_secret: ObjectName | None = None
    token_key: str = "HF_TOKEN"
    offline: bool = False

    @model_validator(mode="before")
    @classmethod
    def _cache_is_writable_unless_offline(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(cache := data.get("cache"), dict):
            defaults = {"path": "/var/cache/hub", "read_only": bool(data.get("offline"))}
            given = {canonical(key) for key in cache}
            return data | {"cache": {k: v for k, v in defaults.items() if k not in given} | cache}
        return data


class Telemetry(Model):
    rate_hz: float = Field(default=10, ge=1, le=10)
    # dcgm-exporter's page on the site's node, as a pod there reaches it. Without it, NVML is read.
    dcgm_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    # False where it is forbidden. Left true, a run finds that out by itself.
    host_pid: bool = True


def _default_plugins() -> dict[str, dict[str, str]]:
    stock = "nvidia.com/gpu.deploy.device-plugin"
    return {NVIDIA_PLUGIN: {stock: "true", "gpu": "off"}, "hami": {stock: "false", "gpu": "on"}}


NodeName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=63)]


class Site(Template):
    description: str = ""
    kubernetes_conn_id: str = CLUSTER_CONN_ID
    namespace: str = Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=63)
    # If it is left out, `node_selector` chooses the node whenever a study or a lone run starts.
    node: NodeName = UNCHOSEN_NODE
    # One set of cores, or every GPU of the node.
    devices: list[Device] = Field(min_length=1, max_length=16)
    # Cores for the load generator. With none, it runs wherever the kernel puts it.
    load_cores: list[NonNegativeInt] = Field(default_factory=list)
    # Mounted read-only in every pod, at the same path.
    host_paths: list[str] = Field(default_factory=list)
    # By engine name, and `aiperf` and `collector`.
    runtimes: dict[str, RuntimeOverride] = Field(default_factory=dict)
    # By hub name. A workload uses the copy only if it names the same revision.
    models: dict[str, ModelFiles] = Field(default_factory=dict)
    # What the node cannot do, each with the reason.
    lacks: dict[Capability, str] = Field(default_factory=dict)

    platform: Platform = "kubernetes"
    # How our own pods, and tenants that name their GPU, reach it without a device plugin.
    gpu_access: GpuAccess = "variable"
    # Under `privileged`: the node's folder with the driver's `lib64` and `bin`, and its mount.
    driver_folder: Volume | None = None
    runtime_class: ObjectName | None = "nvidia"
    image_pull_secrets: list[ObjectName] = Field(default_factory=list)
    # How long a pod may take until its container runs, most of which goes on pulling its image.
    image_pull_limit_s: int = Field(default=1800, ge=5, le=3600)
    tolerations: list[Toleration] = Field(default_factory=list)
    node_selector: Labels = Field(default_factory=dict)
    load_node_selector: Labels = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    resources: dict[Role, dict[Literal["requests", "limits"], dict[str, str]]] = Field(
        default_factory=dict
    )
    hub: Hub = Hub()
    telemetry: Telemetry = Telemetry()
    power: SitePower = SitePower()
    probes: SiteProbes = SiteProbes()
    stack: dict[str, str] = Field(default_factory=dict)
    # By mode, the defaults of its options on this site. A value that a run is given wins.
    mode_options: dict[str, dict[str, bool | str]] = Field(default_factory=dict)

    # The faults that may be injected on its GPUs, although they can reach other work there.
    may_inject: Faults = Field(default_factory=list)
    may_change: list[NodeSetting] = Field(default_factory=list)
    # The node's labels under which each device plugin, and no other, runs there.
    plugins: dict[str, Labels] = Field(default_factory=_default_plugins)
    # From the names that modes use to those in the plugin's and the MIG manager's ConfigMaps.
    plugin_configs: dict[str, LabelValue] = Field(default_factory=dict)
    mig_layouts: dict[str, LabelValue] = Field(default_factory=dict)
    switch_limit_s: int = Field(default=600, ge=5, le=1800)

    @model_validator(mode="before")
    @classmethod
    def _uuids_await_the_node(cls, data: Any) -> Any:
        """Give the GPUs of an unchosen node placeholder UUIDs, so that runs can be previewed."""
        if not isinstance(data, dict) or "node" in map(canonical, data):
            return data
        given = {canonical(key): value for key, value in data.items()}
        if not given.get("node_selector"):
            raise ValueError("give `node`, or the labels that choose it as `node_selector`")
        if not isinstance(devices := given.get("devices"), list):
            return data
        others = {key: value for key, value in data.items() if canonical(key) != "devices"}
        return others | {"devices": [_with_placeholder(*each) for each in enumerate(devices)]}

    @model_validator(mode="after")
    def _devices_are_alike(self) -> Self:
        if len(self.devices) > 1 and any(device.kind == "cpu" for device in self.devices):
            raise ValueError("devices: a site has one set of cores, or GPUs alone")
        if len({(device.memory_mib, device.sms) for device in self.devices}) > 1:
            raise ValueError("devices: the GPUs of a site must have the same memory and SMs")
        for field in ("name", "uuid"):
            values = [getattr(device, field) for device in self.devices]
            if twice := next((value for value in values if values.count(value) > 1), None):
                raise ValueError(f"devices: {twice} is listed twice")
        return self

    @model_validator(mode="after")
    def _privileged_pods_find_the_driver(self) -> Self:
        folder = self.driver_folder
        if self.gpu_access == "privileged" and not (folder and folder.host_path):
            raise ValueError("gpu_access: privileged needs a `driver_folder` with a `host_path`")
        return self

    @property
    def device(self) -> Device:
        """The first. All are of one kind and size."""
        return self.devices[0]

    @property
    def awaits_node(self) -> bool:
        return self.node == UNCHOSEN_NODE

    def with_uuids(self, uuids: list[str]) -> Self:
        """Return the site with these UUIDs for its GPUs, in the order of `devices`."""
        if self.device.kind == "cpu":
            return self
        if len(uuids) != len(self.devices):
            raise InputError(f"the site {self.name} has {len(self.devices)} GPUs, not {len(uuids)}")
        devices = [
            Device.parse(device.model_dump() | {"uuid": uuid}, f"the site {self.name}")
            for device, uuid in zip(self.devices, uuids, strict=True)
        ]
        return self.model_copy(update={"devices": devices})

    def runtime(self, name: str, default: Runtime) -> Runtime:
        own = self.runtimes.get(name, RuntimeOverride())
        return Runtime(image=own.image or default.image, program=own.program or default.program)

    @property
    def is_example(self) -> bool:
        return self.name in EXAMPLE_SITES.values()

    @property
    def load_shares_device(self) -> bool:
        if self.device.kind == "gpu":
            return False
        return not self.load_cores or not set(self.load_cores).isdisjoint(self.device.cores)


def _with_placeholder(index: int, device: object) -> object:
    if not isinstance(device, dict):
        return device
    given = {canonical(key): value for key, value in device.items()}
    if given.get("kind") == "cpu":
        return device
    if "uuid" in given:
        raise ValueError(
            "devices: a site with no `node` reads its GPUs' UUIDs from the node that it chooses; "
            "leave `uuid` out, or give `node`"
        )
    return device | {"uuid": f"GPU-00000000-0000-0000-0000-{index:012}"}


def site_in_connection(name: str, extra: object) -> dict[str, Any]:
    """A Kubernetes connection can describe a site of its own cluster, under `site` in its extra."""
    conn_id = f"{SITE_CONN_PREFIX}{name}"
    content = extra.get("site") if isinstance(extra, dict) else None
    if not isinstance(content, dict):
        raise InputError(f'the connection {conn_id} needs {{"site": {{...}}}} in its extra')
    named = any(canonical(key) == "kubernetes_conn_id" for key in content)
    return content if named else {"kubernetes_conn_id": conn_id, **content}
