"""Reads the energy of the node's processors and memory from RAPL's counters in powercap."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from sources import Missing, Reading, Value

COMPONENTS = ("package", "core", "uncore", "dram", "psys")
# The narrowest counters wrap at 65 kJ, so a longer gap could hide a whole wrap.
_LONGEST_GAP_S = 30
# A counter that is reset, as on waking from sleep, looks like a wrap at an impossible power.
_MAX_POWER_W = 3000
_MOVES_WITHIN_S = 0.1
_STILL = Missing("its counter does not move")


class RaplSource:
    """The telemetry source for RAPL: each component's joules, summed over all sockets.

    The count restarts from 0 after a reset of a counter or a long gap.
    """

    def __init__(
        self,
        device: str,
        powercap: str = "/sys/class/powercap",
        clock: Callable[[], float] = time.monotonic,
        cpuinfo: Path = Path("/proc/cpuinfo"),
    ) -> None:
        self._device, self._powercap, self._clock = device, Path(powercap), clock
        self._components = {
            name: _Component(zones) for name, zones in _zones(self._powercap).items()
        }
        # On AMD and Hygon processors, `core` counts only a single core of each socket.
        if re.search("AuthenticAMD|HygonGenuine", cpuinfo.read_text()):
            self._components.pop("core", None)

    def describe(self) -> dict[str, str]:
        """Test the RAPL counters, and return which components have one that works.

        They are listed under the key `rapl`. If none works, `rapl_missing` says why.
        """
        if not self._components:
            return {
                "rapl_missing": "the node has no RAPL counters, as is usual on a virtual machine"
            }
        trials = {name: _Component(each.zones) for name, each in self._components.items()}
        for trial in trials.values():
            trial.joules(self._clock())
        time.sleep(_MOVES_WITHIN_S)
        found = {name: trial.joules(self._clock()) for name, trial in trials.items()}
        reasons = {name: each.reason for name, each in found.items() if isinstance(each, Missing)}
        if working := [name for name in found if name not in reasons]:
            return {"rapl": ", ".join(working)}
        name, reason = next(iter(reasons.items()))
        return {"rapl_missing": f"RAPL lists {name}, but {reason}"}

    def sample(self) -> Iterator[Reading]:
        if self._components:
            time_ns, now_s = time.time_ns(), self._clock()
            values = {
                f"rapl_{name}_j": each.joules(now_s) for name, each in self._components.items()
            }
            yield Reading(self._device, None, values, time_ns)


class _Component:
    def __init__(self, zones: list[Path]) -> None:
        self.zones = zones
        self._last: tuple[float, list[int]] | None = None
        self._total_uj = 0
        self._has_moved = False

    def joules(self, now_s: float) -> Value:
        """Return the joules counted so far over all sockets.

        If one socket cannot be read, the result is missing, since a partial sum would look
        complete.
        """
        try:
            counts = [int((zone / "energy_uj").read_text()) for zone in self.zones]
            steps = self._steps_uj(now_s, counts)
        except PermissionError:
            return Missing("only root may read energy_uj, and the collector is not the node's root")
        except (OSError, ValueError) as error:
            return Missing(f"its counter cannot be read: {error}")
        self._last = now_s, counts
        self._total_uj = 0 if steps is None else self._total_uj + sum(steps)
        self._has_moved |= self._total_uj > 0
        return self._total_uj / 1e6 if self._has_moved else _STILL

    def _steps_uj(self, now_s: float, counts: list[int]) -> list[int] | None:
        """Return each socket's microjoules since the last reading, or None after a gap or reset."""
        if self._last is None or now_s - self._last[0] > _LONGEST_GAP_S:
            return None
        then_s, before = self._last
        steps = [
            new - old + (int((zone / "max_energy_range_uj").read_text()) if new < old else 0)
            for zone, old, new in zip(self.zones, before, counts, strict=True)
        ]
        max_uj = _MAX_POWER_W * 1e6 * max(now_s - then_s, _MOVES_WITHIN_S)
        return steps if all(0 <= step <= max_uj for step in steps) else None


def _zones(powercap: Path) -> dict[str, list[Path]]:
    """Return the powercap folders of each RAPL component, such as package or dram.

    AMD's zones are under `intel-rapl` too. `intel-rapl-mmio` repeats the package, and is left out.
    """
    found = defaultdict(list)
    for pattern in ("intel-rapl/intel-rapl:*", "intel-rapl/intel-rapl:*/intel-rapl:*"):
        for zone in sorted(powercap.glob(pattern)):
            try:
                # A zone's name looks like package-0 or package-0-die-1.
                found[(zone / "name").read_text().strip().partition("-")[0]].append(zone)
            except OSError:
                continue
    return {name: found[name] for name in COMPONENTS if name in found}
