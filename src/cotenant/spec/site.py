"""A site: where a run happens."""

from pydantic import Field, NonNegativeInt, field_validator

from cotenant.spec.templates import Capability, DeviceKind, Location, Template
from cotenant.spec.validation import Model

EMBEDDED_SITE = "embedded"
EXAMPLE_SITE = "example"


class Device(Model):
    name: str = Field(pattern=r"^[\w.-]+$", max_length=63)
    kind: DeviceKind
    memory_mib: int = Field(gt=0)
    cores: list[NonNegativeInt] = Field(min_length=1, max_length=4096)

    @field_validator("cores")
    @classmethod
    def _each_core_once(cls, cores: list[int]) -> list[int]:
        return sorted(set(cores))


class RuntimeOverride(Model):
    image: str | None = None
    program: str | None = None


class ModelFiles(Model):
    """A copy of a hub's model on the node, inside one of the site's `host_paths`."""

    revision: str | None = None
    model: Location
    tokenizer: Location


class Site(Template):
    kubernetes_conn_id: str
    namespace: str = Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=63)
    node: str = Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=63)
    devices: list[Device] = Field(min_length=1, max_length=1)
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

    @property
    def device(self) -> Device:
        return self.devices[0]

    @property
    def load_shares_device(self) -> bool:
        return not self.load_cores or not set(self.load_cores).isdisjoint(self.device.cores)
