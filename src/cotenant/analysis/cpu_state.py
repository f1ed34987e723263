"""Parses what `cpu_state.sh` reads from the kernel inside a tenant's container."""

import math
from collections import defaultdict
from dataclasses import dataclass

UNLIMITED = math.inf
# cgroup v1 has no word for "no limit", only a number near the top of 63 bits.
_V1_UNLIMITED_BYTES = 2**62
# Linux can be built for no more.
_MOST_CORES = 8192


@dataclass(frozen=True)
class CpuState:
    """None means that the value could not be read, which proves nothing either way."""

    # The cores that any thread of the container may run on.
    cores: list[int] | None
    cpu_limit_cores: float | None
    memory_limit_mib: float | None


def parse_core_list(text: str) -> list[int]:
    """The kernel's list format, such as `0-2,5`."""
    cores: list[int] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        if not int(first) <= int(last or first) < _MOST_CORES or len(cores) > _MOST_CORES:
            raise ValueError(f"{text!r:.80} is no list of cores")
        cores += range(int(first), int(last or first) + 1)
    return cores


def parse_cpu_state(output: str) -> CpuState:
    lines: dict[str, list[str]] = defaultdict(list)
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        lines[key].append(value.strip())
    try:
        if "end" in lines:
            first = {key: values[0] for key, values in lines.items()}
            cores = {core for each in lines["thread_cores"] for core in parse_core_list(each)}
            return CpuState(
                sorted(cores) or None, _parse_cpu_limit(first), _parse_memory_limit(first)
            )
    except (ValueError, KeyError, ArithmeticError):
        pass
    return CpuState(None, None, None)


def _parse_cpu_limit(files: dict[str, str]) -> float | None:
    if "cpu.max" in files:
        quota, period = files["cpu.max"].split()
    elif "cpu.cfs_quota_us" in files:
        quota, period = files["cpu.cfs_quota_us"], files["cpu.cfs_period_us"]
    else:
        return _without_controller(files, "cpu")
    return UNLIMITED if quota in ("max", "-1") else _amount(quota) / _amount(period)


def _parse_memory_limit(files: dict[str, str]) -> float | None:
    limit = files.get("memory.max", files.get("memory.limit_in_bytes"))
    if limit is None:
        return _without_controller(files, "memory")
    is_unlimited = limit == "max" or _amount(limit) > _V1_UNLIMITED_BYTES
    return UNLIMITED if is_unlimited else _amount(limit) / 2**20


def _amount(text: str) -> int:
    if not 0 <= (amount := int(text)) < 2**64:
        raise ValueError(f"{text!r:.80} is no amount")
    return amount


def _without_controller(files: dict[str, str], controller: str) -> float | None:
    """A v2 cgroup for which a controller is switched off has no limit, and no file to say so."""
    enabled = files.get("cgroup.controllers")
    return UNLIMITED if enabled is not None and controller not in enabled.split() else None
