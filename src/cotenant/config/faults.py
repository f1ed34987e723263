"""The faults that a run can inject, and where each of them applies."""

from typing import Literal, NamedTuple, get_args

Fault = Literal[
    "oom",
    "illegal_address",
    "trap",
    "device_assert",
    "kill_busy",
    "terminate_busy",
    "compute_hog",
    "memory_hog",
]
VictimKind = Literal["server", "loop"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
VICTIM_KINDS: tuple[VictimKind, ...] = get_args(VictimKind)
HOGS: tuple[Fault, ...] = ("compute_hog", "memory_hog")
_GPU_ONLY: tuple[Fault, ...] = ("trap", "device_assert", "terminate_busy")


class FaultCase(NamedTuple):
    """One fault trial: the kind of victim, the fault to inject, and the trial's number."""

    victim: VictimKind
    fault: Fault
    trial: int

    @property
    def name(self) -> str:
        return f"{self.fault}-{self.victim}-{self.trial}"


def why_not_applicable(fault: Fault, tenants: int, on_gpu: bool, own_mps: bool) -> str | None:
    """Return why a fault cannot be injected in such a run, or None if it can."""
    if tenants == 1:
        return "its one tenant has no neighbour"
    if fault in _GPU_ONLY and not on_gpu:
        return "only a GPU has this fault"
    if fault == "terminate_busy" and not own_mps:
        return "it needs an MPS daemon that the run has started itself"
    return None


def needs_consent(fault: Fault, on_gpu: bool) -> bool:
    """Tell whether injecting a fault needs the site's consent, as all but `oom` do on a GPU.

    The others run a GPU kernel, while an oversized allocation is refused before it takes anything.
    """
    return on_gpu and fault != "oom"


def ends_a_context(fault: Fault) -> bool:
    """Tell whether a fault kills a CUDA context, after which an MPS server may need a restart."""
    return fault != "oom" and fault not in HOGS
