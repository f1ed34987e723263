"""The stand-in's cards, by default the A100-SXM4-40GB, and what a stack can grant of one."""

import re
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

PRODUCT = "NVIDIA A100-SXM4-40GB"
DRIVER_VERSION = "615.71.09"
CUDA_VERSION = "13.4"
MEMORY_MIB = 40960
USABLE_MIB = 40442
CONTEXT_MIB = 416
SMS = 108
SMS_PER_CHUNK = 2
POWER_W = 300

DEFAULT_COMPUTE_MODE, PROHIBITED, EXCLUSIVE_PROCESS = 0, 2, 3

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, DEVICE_UNAVAILABLE = 1, 2, 3, 46
NO_DEVICE, INVALID_CONTEXT, NOT_PERMITTED = 100, 201, 800
MPS_CONNECTION_FAILED, MPS_SERVER_NOT_READY = 805, 807
ILLEGAL_ADDRESS, ASSERT, LAUNCH_FAILED, MPS_CLIENT_TERMINATED = 700, 710, 719, 810


class MigProfile(NamedTuple):
    per_gpu: int
    sms: int
    memory_mib: int


MIG_PROFILES = {
    "1g.5gb": MigProfile(7, 14, 4864),
    "1g.10gb": MigProfile(4, 14, 9984),
    "2g.10gb": MigProfile(3, 28, 9984),
    "3g.20gb": MigProfile(2, 42, 20096),
    "4g.20gb": MigProfile(1, 56, 20096),
    "7g.40gb": MigProfile(1, 98, 40192),
}


@dataclass(frozen=True)
class Card:
    product: str
    compute_capability: str
    sms: int
    memory_mib: int
    usable_mib: int  # What is left after the driver's own reserve.
    mig_profiles: dict[str, MigProfile] = field(default_factory=dict)


A100 = Card(PRODUCT, "8.0", SMS, MEMORY_MIB, USABLE_MIB, MIG_PROFILES)
# Made-up cards, which cards.yaml will never list. The second is an A100 under another name.
UNLISTED_CARD = Card("NVIDIA RTX Stand-in", "8.9", 76, 16376, 15944)
UNLISTED_MIG_CARD = Card("NVIDIA Stand-in 40GB", "8.0", SMS, MEMORY_MIB, USABLE_MIB, MIG_PROFILES)


class RefusedError(Exception):
    """A refused driver call. Its reason is printed in the pod, to explain a wrong manifest."""

    def __init__(self, reason="", code=NO_DEVICE):
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class MpsLimits:
    thread_pct: float = 100
    memory_mib: int | None = None  # For each client, which still sees the whole GPU's total.
    partition_sms: int = SMS

    @property
    def sms(self):
        return max(1, int(self.partition_sms * self.thread_pct / 100) // 2) * 2


@dataclass(frozen=True)
class Grant:
    """The GPUs that a container may use, and the limits on it."""

    uuids: tuple[str, ...] = ()
    booked_mib: int | None = None  # What a scheduler set aside, enforced or not.
    cap_mib: int | None = None  # For the whole container, which sees it as the total.
    hami: bool = False
    core_limit_pct: int = 0
    mps: MpsLimits | None = None  # The limits of an MPS daemon that the stack runs itself.
    mig_profile: str | None = None
    mig_index: int | None = None


def gpu_uuid(index):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpu-{index}')}"


def mig_uuid(parent, profile, index):
    return f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{parent}/{profile}/{index}')}"


def mebibytes(text):
    """Parse a size in the form of MPS (20G, 512MB) or Kubernetes (20Gi) into MiB."""
    size = re.fullmatch(r"(\d+)([KMG])[Bi]?", str(text))
    if not size:
        raise ValueError(f"Invalid memory size {text!r}")
    return int(size[1]) * 1024 ** "KMG".index(size[2]) // 1024


def select_devices(listing, uuids):
    """Return the UUIDs that a comma-separated list of UUIDs and ordinals names."""
    names = {str(index): each for index, each in enumerate(uuids)} | {each: each for each in uuids}
    return tuple(names[name] for name in listing.split(",") if name in names)
