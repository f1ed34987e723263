"""What CUDA shows to one process, and the memory that it holds."""

import itertools
import time
import uuid
from dataclasses import replace
from pathlib import Path

from tests.gpu import hardware
from tests.gpu.hami_limiter import CoreLimiter
from tests.gpu.hardware import (
    CONTEXT_MIB,
    MpsLimits,
    RefusedError,
    mebibytes,
    select_devices,
)
from tests.gpu.kernels import KernelQueue

_MIB = 2**20
_CONTEXT = "context"
_LOOK_EVERY_S = 0.25
_ENGINE_SHARE = 0.8
_UNSIZED_ENGINE_MIB = 4096


class CudaProcess(KernelQueue):
    """One process's CUDA state. Its `cu_*` methods answer cuda_stub.c with up to two numbers."""

    def __init__(self, driver, caller, grant):
        self._driver, self.caller = driver, caller
        if grant.hami and "no_hami_library" in driver.faults:
            grant = replace(grant, hami=False, cap_mib=None, core_limit_pct=0)
        if grant.hami and caller.env.get("CUDA_DISABLE_CONTROL") == "true":
            grant = replace(grant, cap_mib=None, core_limit_pct=0)
        self.grant = grant
        self.devices = ()
        self.mps = self.mps_namespace = None
        self.is_engine = False
        self._limiter, self._looked_at, self._cpu_ticks = None, None, 0
        self._held_mib = {}
        self._addresses = itertools.count(2**40, 2**32)

    @property
    def gpu(self):
        if not self.devices:
            raise RefusedError(code=hardware.NOT_INITIALIZED)
        return self.devices[0]

    @property
    def held_mib(self):
        return sum(self._held_mib.values())

    @property
    def has_context(self):
        return _CONTEXT in self._held_mib

    @property
    def sms(self):
        if self.grant.mig_profile:
            return self._driver.card.mig_profiles[self.grant.mig_profile].sms
        enforced = "core_limit_not_enforced" not in self._driver.faults
        return self.mps_sms if self.mps and enforced else self._driver.card.sms

    @property
    def mps_sms(self):
        partition_sms = min(self.mps.partition_sms, self._driver.card.sms)
        return replace(self.mps, partition_sms=partition_sms).sms

    def limited_use_pct(self):
        """Return the engine's SM use under HAMi's limiter. It has demand only while it serves."""
        now = time.monotonic()
        if self._limiter is None:
            self._limiter = CoreLimiter(self.grant.core_limit_pct, self._driver.card.sms)
            self._looked_at = now
        if now - self._looked_at >= _LOOK_EVERY_S:
            demand_pct = self._driver.engine_demand_pct if self._is_serving() else 0
            uses_graphs = "GGML_CUDA_DISABLE_GRAPHS" not in self.caller.env
            self._limiter.advance(now - self._looked_at, demand_pct, uses_graphs)
            self._looked_at = now
        return self._limiter.use_pct

    def _is_serving(self):
        """Return whether the real server, which computes on the CPU, worked since the last look."""
        try:
            fields = (
                Path(f"/proc/{self.caller.pids[0]}/stat").read_text().rpartition(")")[2].split()
            )
        except OSError:
            return False
        before, self._cpu_ticks = self._cpu_ticks, int(fields[11]) + int(fields[12])
        return self._cpu_ticks > before or fields[0] == "R"

    def cu_wants_hami(self, _):
        return (self.grant.hami,)

    def cu_init(self, _):
        devices = self.caller.cuda_devices(self.grant.uuids)
        if not devices:
            raise RefusedError("CUDA_VISIBLE_DEVICES names none of the container's GPUs")
        if self._driver.mig_profile and not self.grant.mig_profile:
            raise RefusedError("The GPUs are in MIG mode, and the container has no instance")
        self._join_mps(devices)
        # HAMi's library finds its PID on the host by creating a context for a moment.
        self._driver.contexts_created += self.grant.hami
        self.devices = devices

    def cu_device(self, ordinal):
        return (self.devices.index(self.gpu) + ordinal,)

    def cu_device_count(self, _):
        return (len(self.devices),)

    def cu_attribute(self, number):
        values = {16: self.sms, 133: self.mps is not None}
        if number not in values:
            raise RefusedError(code=hardware.INVALID_VALUE)
        return (values[number],)

    def cu_uuid(self, of_instance):
        name = self.gpu
        if of_instance and self.grant.mig_profile:
            name = hardware.mig_uuid(name, self.grant.mig_profile, self.grant.mig_index)
        return divmod(uuid.UUID(name[4:]).int, 2**64)

    def cu_total_memory(self, _):
        return ((self.grant.cap_mib or self._driver.card.usable_mib) * _MIB,)

    def cu_create_context(self, _):
        # MPS clients share their server's context, which is the one process that the mode allows.
        mode = self._driver.compute_modes[self.gpu]
        others = [each for each in self._driver.processes_on(self.gpu) if each is not self]
        is_taken = any(not (each.mps and self.mps) for each in others)
        if mode == hardware.PROHIBITED or (mode == hardware.EXCLUSIVE_PROCESS and is_taken):
            raise RefusedError(code=hardware.DEVICE_UNAVAILABLE)
        self._hold(_CONTEXT, CONTEXT_MIB)
        self._driver.contexts_created += 1

    def cu_destroy_context(self, _):
        self._held_mib.clear()

    def cu_memory_info(self, _):
        self._need_context()
        return (self._room_mib(capped=True) * _MIB, *self.cu_total_memory(0))

    def cu_allocate(self, size):
        self._need_context()
        address = next(self._addresses)
        self._hold(address, -(-size // _MIB))
        return (address,)

    def cu_free(self, address):
        if self._held_mib.pop(address, None) is None:
            raise RefusedError(code=hardware.INVALID_VALUE)

    def cu_start_engine(self, _):
        self.cu_init(0)
        self.cu_create_context(0)
        shares = [self.grant.booked_mib, self.grant.cap_mib, self.mps and self.mps.memory_mib]
        share_mib = min(filter(None, shares), default=0)
        size_mib = self._driver.engine_mib or int(_ENGINE_SHARE * share_mib) or _UNSIZED_ENGINE_MIB
        self._hold("model", max(1, size_mib - CONTEXT_MIB))
        self.is_engine = True

    def _need_context(self):
        if not self.has_context:
            raise RefusedError(code=hardware.INVALID_CONTEXT)

    def _hold(self, key, size_mib):
        if size_mib > self._room_mib(capped="cap_not_enforced" not in self._driver.faults):
            raise RefusedError(code=hardware.OUT_OF_MEMORY)
        self._held_mib[key] = size_mib

    def _room_mib(self, capped):
        on_gpu = self._driver.processes_on(self.gpu)
        room = [self._driver.card.usable_mib - sum(each.held_mib for each in on_gpu)]
        if capped and self.grant.cap_mib:
            in_pod = [each for each in on_gpu if each.caller.pod_uid == self.caller.pod_uid]
            room.append(self.grant.cap_mib - sum(each.held_mib for each in in_pod))
        if capped and self.mps and self.mps.memory_mib:
            room.append(self.mps.memory_mib - self.held_mib)
        return max(0, min(room))

    def _join_mps(self, devices):
        if "outside_mps" in self._driver.faults:
            return
        # A pod's own variable replaces the one that a stack injects.
        if self.grant.mps and "CUDA_MPS_PIPE_DIRECTORY" not in self.caller.env:
            limits = self.grant.mps
        elif namespace := self._driver.mps.namespace_of(self.caller):
            limits = self._driver.mps.admit(self.caller, namespace, devices[0])
            self.mps_namespace = namespace
        else:
            return
        if "mps_server_fails" in self._driver.faults:
            raise RefusedError(code=hardware.MPS_CONNECTION_FAILED)
        self.mps = _lowered(limits, self.caller.env, devices)


def _lowered(limits, env, devices):
    """Return the MPS limits after a client's variables are applied.

    The variables can only lower the limits, but one that names a wrong device removes the memory
    limit.
    """
    thread_pct = min(limits.thread_pct, float(env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100)))
    sizes = [limits.memory_mib]
    for entry in filter(None, env.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "").split(",")):
        name, _, size = entry.partition("=")
        named = select_devices(name, devices)
        if not named:
            return MpsLimits(thread_pct, None, limits.partition_sms)
        if named == devices[:1]:
            sizes.append(mebibytes(size))
    return MpsLimits(thread_pct, min(filter(None, sizes), default=None), limits.partition_sms)
