"""Parses what the probe sees inside a GPU tenant, and what the collector sees from outside."""

import re
from typing import Annotated

import msgspec

from cotenant.common.errors import CotenantError
from cotenant.common.strict_json import decode_json

_PROBE_PREFIX = "cotenant-probe "
# It is the GPU's process on behalf of its clients. The kernel keeps 15 characters of a name.
_MPS_SERVER = "nvidia-cuda-mps"
_GPU_LINE = re.compile(r"^GPU \d+: .*\(UUID: (GPU-[\w-]+)\)", re.M)
_INSTANCE_LINE = re.compile(r"^\s+MIG (\S+)\s.*\(UUID: (MIG-[\w/-]+)\)", re.M)
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Mib = Annotated[float, msgspec.Meta(ge=0, le=2**30)]


class StartReport(msgspec.Struct):
    """Of the allocation that was tried before the engine started."""

    tried_mib: float = 0
    allocated_mib: float | None = None
    refusal: str | None = None
    error: str | None = None


class ContainerProcess(msgspec.Struct):
    pid: int
    name: str | None = None
    cuda: bool = False
    hami: str | None = None


class Inside(msgspec.Struct):
    """None means that the value could not be read, which proves nothing either way."""

    nvidia_smi: str | None = None
    devices: _Count | None = None
    uuid: str | None = None
    # Under MIG, that of the instance that CUDA gives it.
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
        """The physical GPUs that its engine can reach."""
        listed = _GPU_LINE.findall(self.nvidia_smi or "")
        if len(listed) != 1 and self.devices == 1 and self.uuid:
            parents = [gpu for gpu, _, uuid in self._listed_instances if uuid == self.mig_uuid]
            return parents or [self.uuid]
        return listed

    @property
    def mig_instances(self) -> list[tuple[str, str]]:
        """Return the instances that the engine can reach, each as its profile and its UUID.

        A container that has every GPU lists every instance, and CUDA_VISIBLE_DEVICES picks one.
        """
        listed = [(profile, uuid) for _, profile, uuid in self._listed_instances]
        own = [each for each in listed if each[1] == self.mig_uuid]
        return own if own and self.devices == 1 else listed

    @property
    def _listed_instances(self) -> list[tuple[str, str, str]]:
        """Return the GPU's UUID, the profile and the UUID of each instance in `nvidia-smi -L`."""
        parts = _GPU_LINE.split(self.nvidia_smi or "")
        return [
            (gpu, profile, uuid)
            for gpu, lines in zip(parts[1::2], parts[2::2], strict=True)
            for profile, uuid in _INSTANCE_LINE.findall(lines)
        ]


class GpuProcess(msgspec.Struct):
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
        return not (self.tenant or self.is_mps_server)

    def __str__(self) -> str:
        return f"{self.name or 'an unknown program'} (PID {self.pid})"


class MigInstance(msgspec.Struct):
    uuid: str
    sms: int | None = None
    memory_mib: float | None = None


class Gpu(msgspec.Struct):
    uuid: str
    product: str | None = None
    memory_mib: float | None = None
    memory_used_mib: float | None = None
    memory_free_mib: float | None = None
    processes: list[GpuProcess] | None = None
    mig_instances: list[MigInstance] = []

    @property
    def foreign(self) -> list[GpuProcess]:
        return [each for each in self.processes or [] if each.is_foreign]


class Inspection(msgspec.Struct):
    error: str | None = None
    gpus: list[Gpu] = []

    def gpu(self, uuid: str | None) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)


class Outside(msgspec.Struct):
    host_pid: bool
    now: Inspection
    # Taken before any tenant was there, and before each one started.
    marks: dict[str, Inspection]


class Partition(msgspec.Struct):
    id: str
    sms: int | None = None


class MpsClients(msgspec.Struct):
    """As the run's own MPS daemon lists them."""

    pids: list[int] | None = None
    partitions: list[Partition] = []


IDLE_MARK = "idle"


def parse_inside(printed: str) -> Inside:
    """Sharing layers print their own lines around the probe's."""
    for line in printed.splitlines():
        if (start := line.find(_PROBE_PREFIX)) >= 0:
            try:
                return decode_json(line[start + len(_PROBE_PREFIX) :].encode(), Inside)
            except ValueError as error:
                return Inside(error=str(error))
    return Inside(error=printed.replace("\0", "").strip()[-200:] or None)


def parse_outside(answer: object) -> Outside:
    try:
        return msgspec.convert(answer, Outside)
    except msgspec.ValidationError as error:
        raise CotenantError(f"The collector's inspection cannot be read: {error}") from None
