"""Parses the state of the GPUs, as seen in a tenant's container and by the host's collector."""

import re
from typing import Annotated

import msgspec

from cotenant.common.errors import CotenantError
from cotenant.common.strict_json import decode_json

_PROBE_PREFIX = "cotenant-probe "
# The MPS server uses the GPU on behalf of its clients. Linux cuts process names to 15 characters.
_MPS_SERVER = "nvidia-cuda-mps"
_GPU_LINE = re.compile(r"^GPU \d+: .*\(UUID: (GPU-[\w-]+)\)", re.M)
_INSTANCE_LINE = re.compile(r"^\s+MIG (\S+)\s.*\(UUID: (MIG-[\w/-]+)\)", re.M)
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Mib = Annotated[float, msgspec.Meta(ge=0, le=2**30)]

# The name of the snapshot that is taken before any tenant exists.
IDLE_SNAPSHOT = "idle"


class StartReport(msgspec.Struct):
    """The result of the trial allocation of GPU memory that was made before the engine started."""

    tried_mib: float = 0
    allocated_mib: float | None = None
    refusal: str | None = None
    error: str | None = None


class ContainerProcess(msgspec.Struct):
    """A process in a tenant's container, and whether it has loaded CUDA or HAMi's library."""

    pid: int
    name: str | None = None
    cuda: bool = False
    hami: str | None = None


class ContainerView(msgspec.Struct):
    """What the GPU probe saw inside a tenant's container.

    None means that a value could not be read, which proves nothing either way.
    """

    nvidia_smi: str | None = None
    devices: _Count | None = None
    uuid: str | None = None
    # The UUID of the MIG instance that CUDA gives the container.
    mig_uuid: str | None = None
    total_mib: _Mib | None = None
    sms: _Count | None = None
    mps: bool | None = None
    error: str | None = None
    start: StartReport | None = None
    processes: list[ContainerProcess] | None = None
    hami_sha256: str | None = None
    env: dict[str, str] = {}

    @property
    def gpu_uuids(self) -> list[str]:
        """The UUIDs of the physical GPUs that the tenant's engine can reach."""
        listed = _GPU_LINE.findall(self.nvidia_smi or "")
        if len(listed) != 1 and self.devices == 1 and self.uuid:
            parents = [gpu for gpu, _, uuid in self._listed_instances if uuid == self.mig_uuid]
            return parents or [self.uuid]
        return listed

    @property
    def mig_instances(self) -> list[tuple[str, str]]:
        """The MIG instances that the engine can reach, each as its profile and its UUID.

        A container that has every GPU lists every instance, and CUDA_VISIBLE_DEVICES picks one.
        """
        listed = [(profile, uuid) for _, profile, uuid in self._listed_instances]
        visible = [each for each in listed if each[1] == self.mig_uuid]
        return visible if visible and self.devices == 1 else listed

    @property
    def _listed_instances(self) -> list[tuple[str, str, str]]:
        """List the MIG instances in `nvidia-smi -L`: each one's GPU UUID, profile and own UUID."""
        parts = _GPU_LINE.split(self.nvidia_smi or "")
        return [
            (gpu, profile, uuid)
            for gpu, lines in zip(parts[1::2], parts[2::2], strict=True)
            for profile, uuid in _INSTANCE_LINE.findall(lines)
        ]


class GpuProcess(msgspec.Struct):
    """A process that the driver lists on a GPU, with its tenant if that is known."""

    pid: int
    name: str | None = None
    tenant: str | None = None
    memory_mib: float | None = None
    mps: bool = False

    @property
    def is_mps_server(self) -> bool:
        return self.tenant is None and (self.name or "").startswith(_MPS_SERVER)

    @property
    def is_foreign(self) -> bool:
        """Whether the process is neither a tenant's nor the MPS server."""
        return not (self.tenant or self.is_mps_server)

    def __str__(self) -> str:
        return f"{self.name or 'an unknown program'} (PID {self.pid})"


class MigInstance(msgspec.Struct):
    uuid: str
    sms: int | None = None
    memory_mib: float | None = None


class Gpu(msgspec.Struct):
    """One physical GPU, as the collector sees it from the host."""

    uuid: str
    product: str | None = None
    memory_mib: float | None = None
    memory_used_mib: float | None = None
    memory_free_mib: float | None = None
    processes: list[GpuProcess] | None = None
    mig_instances: list[MigInstance] = []

    @property
    def foreign(self) -> list[GpuProcess]:
        """The processes on this GPU that are neither a tenant's nor the MPS server."""
        return [each for each in self.processes or [] if each.is_foreign]


class Inspection(msgspec.Struct):
    """A snapshot of the node's GPUs, or the error that prevented it."""

    error: str | None = None
    gpus: list[Gpu] = []

    def gpu(self, uuid: str | None) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)


class HostView(msgspec.Struct):
    """What the collector sees of the GPUs from the host: their state now, and earlier snapshots."""

    host_pid: bool
    now: Inspection
    # The snapshots by name: one before any tenant existed, and one before each tenant started.
    marks: dict[str, Inspection]


class Partition(msgspec.Struct):
    """A static partition of a GPU's SMs under MPS."""

    id: str
    sms: int | None = None


class MpsClients(msgspec.Struct):
    """The client processes and the partitions that the run's own MPS daemon lists."""

    pids: list[int] | None = None
    partitions: list[Partition] = []


def parse_container_view(printed: str) -> ContainerView:
    """Parse the GPU probe's output. Output that cannot be parsed gives a result with an `error`.

    Other lines are skipped, since sharing layers such as HAMi print their own around the probe's.
    """
    for line in printed.splitlines():
        if (start := line.find(_PROBE_PREFIX)) >= 0:
            try:
                return decode_json(line[start + len(_PROBE_PREFIX) :].encode(), ContainerView)
            except ValueError as error:
                return ContainerView(error=str(error))
    return ContainerView(error=printed.replace("\0", "").strip()[-200:] or None)


def parse_host_view(answer: object) -> HostView:
    """Parse the collector pod's report of the GPUs' state, or raise an error if it is malformed."""
    try:
        return msgspec.convert(answer, HostView)
    except msgspec.ValidationError as error:
        raise CotenantError(f"The collector's inspection cannot be read: {error}") from None
