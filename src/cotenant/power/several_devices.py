"""Looks for signs that a power log has rows of more than one device.

A model that is fitted to two devices at once is wrong for both, and may still pass the gate.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cotenant.analysis.sheets import column_key
from cotenant.power.features import Floats
from cotenant.power.log_times import LogTimes, is_time, read_times

_IDENTITY = re.compile(r"(gpu|device)?(uuid|serial(number|no)?)")
_DEVICE = re.compile(
    r"(gpu|device|dev|card|entity|nvml)(id|idx|index|no|number|name|model)|gpuiid|"
    r"(gpu|device)?(minor(number)?|(pci)?bus(id)?|pci|bdf)|device|dev|card|entity|modelname|"
    r"(host|node|machine|server)(name|id)?|memorytotal(mib)?"
)
# These may also number the rows, or hold a utilisation.
_MAYBE_DEVICE = ("gpu", "index", "idx", "id", "gpunum")
_PRODUCT = re.compile(r"NVIDIA |Tesla |GeForce |Quadro ")
_ADDRESS = re.compile(r"\S+:\d+")
_MOST_DEVICES = 64
_MOST_ON_ONE_HOST = 16
# A tool reads all the GPUs of a host within this time, and a script's loop within the longer one.
_TOOL_SPREAD_S, _LOOP_SPREAD_S = 0.05, 0.25
Readings = Callable[[], list[Floats]]
Rows = NDArray[np.intp]


def is_no_measurement(heading: str) -> bool:
    """Return whether a column says which device a row is of, or when it was read."""
    name = _letters(heading)
    return bool(_IDENTITY.fullmatch(name) or _DEVICE.fullmatch(name)) or is_time(heading)


def sign_of_several_devices(
    cells: Mapping[str, Sequence[str]],
    workloads: Sequence[str] | None,
    power_w: Floats,
    readings: Readings,
) -> str:
    """Return the sign in words, or an empty text if there is none. `cells` are by heading."""
    is_nvidia_smi = any(heading.startswith("power.draw") for heading in cells)
    for heading, column in cells.items():
        if _names_devices(_letters(heading), column, is_nvidia_smi, workloads is not None):
            first, second, *_ = dict.fromkeys(filter(None, column))
            return f"its column {heading} has {first!r:.50} and {second!r:.50}"
    if any(_IDENTITY.fullmatch(_letters(heading)) and all(cells[heading]) for heading in cells):
        return ""
    if times := read_times(cells):
        return _sign_in_times(times, workloads, power_w, readings)
    is_numbered = any(_letters(each) == "index" or is_no_measurement(each) for each in cells)
    if is_nvidia_smi and not workloads and not is_numbered and (count := _period(power_w)):
        return f"its rows take turns among {count} levels of power"
    return ""


def _letters(heading: str) -> str:
    return column_key(heading).replace("_", "")


def _names_devices(
    name: str, cells: Sequence[str], is_nvidia_smi: bool, has_workloads: bool
) -> bool:
    counts = Counter(filter(None, cells))
    if len(counts) < 2:
        return False
    if _IDENTITY.fullmatch(name) or _DEVICE.fullmatch(name):
        return True
    if name in ("name", "instance"):
        return all(map((_PRODUCT if name == "name" else _ADDRESS).match, counts))
    if name not in _MAYBE_DEVICE:
        return False
    is_small = all(
        re.fullmatch(r"[0-9]{1,2}(\.0)?", c) and float(c) < _MOST_ON_ONE_HOST for c in counts
    )
    if name == "gpu":
        return is_small or all(cell[0].isalpha() for cell in counts)
    is_repeated = min(counts.values()) > 2 and not has_workloads
    return (is_nvidia_smi and name == "index") or (is_small and is_repeated)


def _sign_in_times(
    times: LogTimes, workloads: Sequence[str] | None, power_w: Floats, readings: Readings
) -> str:
    seconds = times.seconds
    if times.is_absolute and _overlaps_itself(seconds):
        return f"its column {times.heading} goes through the same period more than once"
    rows = np.argsort(seconds, kind="stable") if times.is_absolute else np.arange(len(seconds))
    rows = rows[np.isfinite(seconds[rows])]
    gaps = np.abs(np.diff(seconds[rows]))
    for spread in (0, _TOOL_SPREAD_S / 10, _TOOL_SPREAD_S, _LOOP_SPREAD_S):
        rounds = _rounds(rows, gaps, spread)
        # One time for all the rows of a workload is a label, and not a sampling.
        if rounds is None or len(rounds) <= max(2, len(set(workloads or ()))):
            continue
        if (power_w[rounds] == power_w[rounds[:, :1]]).all():
            continue
        # With coarse times, one device that is read often has several rows for each time too.
        is_precise = np.median(gaps[gaps > spread]) >= 2 * times.resolution_s
        if (is_precise and spread <= _TOOL_SPREAD_S) or _differ_by_place(
            rounds, power_w, readings()
        ):
            same = "nearly the same" if spread else "the same"
            return f"{rounds.shape[1]} rows at a time have {same} {times.heading}"
    return ""


def _overlaps_itself(seconds: Floats) -> bool:
    """Return whether evenly sampled logs of one period have been put one after another."""
    known = seconds[np.isfinite(seconds)]
    gaps = np.diff(known)
    if not (gaps < 0).any() or not (gaps > 0).any():
        return False
    step = np.median(gaps[gaps > 0])
    if np.mean(np.abs(gaps[gaps != 0] - step) <= step / 4) < 0.8:
        return False
    # In order of time, such logs interleave, while the parts of a single one do not.
    crowded, in_file = (
        np.mean(np.abs(each) < 0.75 * step) for each in (np.diff(np.sort(known)), gaps)
    )
    return bool(1 - crowded < 0.8 * (1 - in_file))


def _rounds(rows: Rows, gaps: Floats, spread: float) -> Rows | None:
    """Return groups of rows that were read together, if equal groups come at a steady pace."""
    between, within = gaps[gaps > spread], gaps[gaps <= spread]
    if not (len(between) and len(within)):
        return None
    pace = np.median(between)
    if pace < 4 * np.median(within) or np.median(np.abs(between - pace)) > pace / 4:
        return None
    starts = np.flatnonzero(np.concatenate([[True], gaps > spread]))
    sizes = np.diff(starts, append=len(rows))
    size = int(np.bincount(sizes[sizes > 1]).argmax())
    firsts = starts[sizes == size]
    if (spread and size > _MOST_DEVICES) or size * len(firsts) < len(rows) / 5:
        return None
    return np.asarray(rows[firsts[:, None] + np.arange(size)])


def _differ_by_place(rounds: Rows, power_w: Floats, readings: list[Floats]) -> bool:
    """Return whether a row's values depend on its place in the round, and not on the row before."""
    series = [each[rounds] for each in (power_w, *readings, *_unexplained(power_w, readings))]
    whole = [values[np.isfinite(values).all(axis=1)] for values in series]
    return any(
        _has_steady_place(each) or _has_steady_offset(each) for each in whole if len(each) > 3
    )


def _unexplained(power_w: Floats, readings: list[Floats]) -> list[Floats]:
    """Return the watts that a straight line through the readings does not explain."""
    matrix = np.column_stack([np.ones(len(power_w)), *readings])
    known = np.isfinite(matrix).all(axis=1) & np.isfinite(power_w)
    if known.sum() <= matrix.shape[1]:
        return []
    weights = np.linalg.lstsq(matrix[known], power_w[known], rcond=None)[0]
    return [np.round(power_w - matrix @ weights, 3)]


def _has_steady_place(values: Floats) -> bool:
    """Return whether some place changes far less between rounds than it differs from the next."""
    over_time = np.quantile(np.abs(np.diff(values, axis=0)), 0.8, axis=0)
    to_next = np.quantile(np.abs(np.diff(values, axis=1)), 0.2, axis=0)
    return bool((np.minimum(over_time[:-1], over_time[1:]) < to_next / 5).any())


def _has_steady_offset(values: Floats) -> bool:
    """Return whether the values nearly always rise at one place and fall at another."""
    if len(values) < 12:
        return False
    steps = np.diff(values.ravel(), append=np.nan).reshape(values.shape)[:-1]
    return bool(min((steps > 0).mean(axis=0).max(), (steps < 0).mean(axis=0).max()) >= 0.95)


def _period(power_w: Floats) -> int:
    """Return the number of devices that take turns in a log without times, or 0."""
    for count in range(2, min(_MOST_ON_ONE_HOST, len(power_w) // 16) + 1):
        values = power_w[: len(power_w) // count * count].reshape(-1, count)
        values = values[np.isfinite(values).all(axis=1)]
        # One device that repeats a cycle of loads has a steady power at every place.
        if (
            len(values) > 8
            and np.ptp(values, axis=0).max() > np.ptp(values) / 4
            and _has_steady_place(values)
        ):
            return count
    return 0
