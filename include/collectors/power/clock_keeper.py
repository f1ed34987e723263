"""Locks a device's clock on request, and restores it on exit or when the lock is not renewed.

If its settings include `saved`, the clock settings that an earlier process found, it only restores
those, and exits.
"""

import json
import sys
import threading
from pathlib import Path
from typing import Protocol

from pod_server import Action, Message, Outbox, serve

_CPU_STEP_MHZ = 100


class Clocks(Protocol):
    """The clock controls of a GPU or of a set of CPU cores."""

    def offered_mhz(self) -> list[int]:
        """Return the frequencies that the clock can be locked at, in ascending order."""

    def save(self) -> Message:
        """Return the current settings, in the form that `restore` takes."""

    def lock(self, mhz: int) -> None: ...

    def restore(self, saved: Message) -> None: ...


class GpuClocks:
    """A GPU's graphics clock, locked through NVML."""

    def __init__(self, uuid: str) -> None:
        import pynvml  # Only a GPU run's pod has it.

        pynvml.nvmlInit()
        self._nvml, self._gpu = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def offered_mhz(self) -> list[int]:
        memory_mhz = max(self._nvml.nvmlDeviceGetSupportedMemoryClocks(self._gpu))
        return sorted(self._nvml.nvmlDeviceGetSupportedGraphicsClocks(self._gpu, memory_mhz))

    def save(self) -> Message:
        """Return no settings, since NVML cannot read a lock back. It can only be reset."""
        return {}

    def lock(self, mhz: int) -> None:
        self._nvml.nvmlDeviceSetGpuLockedClocks(self._gpu, mhz, mhz)

    def restore(self, saved: Message) -> None:
        self._nvml.nvmlDeviceResetGpuLockedClocks(self._gpu)


class CpuClocks:
    """Locks the clock of CPU cores by lowering cpufreq's maximum, at which a busy core runs."""

    def __init__(self, folder: str, cores: list[int]) -> None:
        self._folder = Path(folder) / "cpufreq"
        self._policies = [
            policy.name
            for policy in sorted(self._folder.glob("policy*"))
            if set(cores) & set(map(int, (policy / "related_cpus").read_text().split()))
        ]
        if not self._policies:
            raise OSError("the node has no cpufreq, as most virtual machines have none")

    def offered_mhz(self) -> list[int]:
        low = max(self._khz(policy, "min") for policy in self._policies) // 1000
        high = min(self._khz(policy, "max") for policy in self._policies) // 1000
        return sorted(range(high, low, -_CPU_STEP_MHZ))

    def save(self) -> Message:
        return {policy: self._khz(policy, "max") for policy in self._policies}

    def lock(self, mhz: int) -> None:
        self.restore(dict.fromkeys(self._policies, 1000 * mhz))

    def restore(self, saved: Message) -> None:
        for policy in self._policies:
            (self._folder / policy / "scaling_max_freq").write_text(str(int(saved[policy])))

    def _khz(self, policy: str, bound: str) -> int:
        return int((self._folder / policy / f"scaling_{bound}_freq").read_text())


class ClockLock:
    """Holds a device's clock at a fixed frequency, and restores it unless renewed in time."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks, self._saved, self._offered = clocks, clocks.save(), clocks.offered_mhz()
        self._mutex = threading.RLock()
        self._timer: threading.Timer | None = None

    def actions(self) -> dict[str, Action]:
        return {
            "describe": lambda _: {"offered_mhz": self._offered, "saved": self._saved},
            "lock": lambda request: self._lock(request["mhz"], request["for_s"]),
            "renew": lambda request: self._renew(request["for_s"]),
            "restore": lambda _: self.restore(),
        }

    def restore(self) -> None:
        """Restore the original settings, if the clock is locked."""
        with self._mutex:
            if self._timer:
                self._clocks.restore(self._saved)
                self._timer.cancel()
                self._timer = None
                print("The clock is restored")

    def _lock(self, mhz: int, for_s: float) -> None:
        with self._mutex:
            try:
                self._clocks.lock(mhz)
            except OSError:  # It may have taken effect on some cores.
                if self._clocks.save() != self._saved:
                    self._restore_in(0)
                raise
            self._restore_in(for_s)
            print(f"The clock is locked at {mhz} MHz")

    def _renew(self, for_s: float) -> None:
        with self._mutex:
            if not self._timer:
                raise TimeoutError("the lock on the clock has run out")
            self._restore_in(for_s)

    def _restore_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self.restore)
        self._timer.daemon = True
        self._timer.start()


def main(settings: Message) -> None:
    device = settings["device"]
    clocks: Clocks = (
        GpuClocks(device["uuid"])
        if "uuid" in device
        else CpuClocks(settings["sys"], device["cores"])
    )
    if "saved" in settings:
        clocks.restore(settings["saved"])
        return
    clock_lock = ClockLock(clocks)
    try:
        serve(settings["port"], Outbox(Path(settings["folder"])), clock_lock.actions())
    finally:
        clock_lock.restore()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
