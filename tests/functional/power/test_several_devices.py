"""A log of several devices is refused, however it tells them apart. One device's is not."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from cotenant.common.errors import InputError
from cotenant.power.logs.reading import POWER_NAMES, PowerTable

COLUMNS = "power.draw [W], utilization.gpu [%]"
START = datetime.fromisoformat("2026-03-02 23:59:30")


def uses(count, seed=0, is_random=False):
    """Return a load that rises in steps, or jumps about."""
    random = np.random.default_rng(seed)
    return random.integers(0, 101, count) if is_random else np.arange(count) * 6 // count * 20


def readings(use, idle_w=60, seed=0):
    watts = idle_w + 2.4 * use + np.random.default_rng(seed).normal(0, 1, len(use))
    return [f"{w:.2f} W, {u} %" for w, u in zip(watts, use, strict=True)]


def in_ms(seconds):
    return (START + timedelta(seconds=seconds)).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def in_seconds(seconds):
    return in_ms(seconds)[:-4]


def in_minutes(seconds):
    return in_ms(seconds)[:-7]


def since_1970(seconds):
    return str(round(1_772_000_000_000 + 1000 * seconds))


def rows_of(devices, stamp=in_ms, pace_s=1.0, apart_s=0.0):
    return [
        f"{stamp(n * pace_s + place * apart_s)}, {cells}"
        for n, together in enumerate(zip(*devices, strict=True))
        for place, cells in enumerate(together)
    ]


def samples(rows, header=f"timestamp, {COLUMNS}"):
    return PowerTable("\n".join([header, *rows]).encode(), "log").samples(POWER_NAMES, None)


BUSY, TWIN = readings(uses(60)), readings(uses(60), seed=1)
IDLE, COOLER = readings(0 * uses(60), 25, 2), readings(uses(60), 50, 3)


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        *((name, "01") for name in ("gpu", "GPU ID", "index", "minor_number", "device", "id")),
        *((name, ("a1", "b2")) for name in ("serial", "pci.bus_id", "gpu_bus_id", "UUID")),
        *((name, ("n1", "n2")) for name in ("Hostname", "host", "node_name")),
        ("instance", ("n1:9400", "n2:9400")),
        ("name", ("NVIDIA L4", "Tesla T4")),
    ],
)
def test_a_column_that_names_several_devices_is_refused(heading, names):
    rows = [f"{name}, {cells}" for name in names for cells in BUSY]
    with pytest.raises(InputError, match=f"several devices.*its column {heading} has"):
        samples(rows, f"{heading}, {COLUMNS}")
    assert list(samples(rows[:60], f"{heading}, {COLUMNS}").features) == ["utilization_gpu_pct"]


@pytest.mark.parametrize("stamp", [in_ms, since_1970])
@pytest.mark.parametrize("apart_s", [0, 0.002, 0.03])
@pytest.mark.parametrize("devices", [(BUSY, IDLE), (BUSY, TWIN), (BUSY, TWIN, IDLE, COOLER) * 2])
def test_rows_that_were_read_together_are_of_several_devices(devices, apart_s, stamp):
    with pytest.raises(InputError, match=f"several devices.*{len(devices)} rows at a time"):
        samples(rows_of(devices, stamp, apart_s=apart_s))


@pytest.mark.parametrize(
    "devices",
    [
        (BUSY, IDLE),
        (BUSY, COOLER),
        (BUSY, TWIN),
        (readings(uses(60, 1, True)), readings(uses(60, 2, True), seed=1)),
        (readings(uses(60, 1, True)), readings(uses(60, 2, True), 40)),
    ],
)
@pytest.mark.parametrize(("stamp", "apart_s"), [(in_seconds, 0), (in_ms, 0.15)])
def test_devices_are_refused_where_the_times_are_coarse_or_apart(devices, stamp, apart_s):
    with pytest.raises(InputError, match="several devices"):
        samples(rows_of(devices, stamp, apart_s=apart_s))


@pytest.mark.parametrize(("stamp", "pace_s"), [(in_seconds, 0.3), (in_minutes, 5)])
def test_devices_that_are_read_several_times_for_each_timestamp_are_refused(stamp, pace_s):
    load = uses(120, is_random=True)
    with pytest.raises(InputError, match="several devices"):
        samples(rows_of([readings(load), readings(load, 45, 1)], stamp, pace_s))


@pytest.mark.parametrize("later_s", [0, 0.4])
def test_two_hosts_with_one_index_are_refused(later_s):
    rows = [f"0, {row}" for row in rows_of([BUSY])]
    rows += [f"0, {row}" for row in rows_of([TWIN], lambda each: in_ms(each + later_s))]
    with pytest.raises(InputError, match="the same period more than once"):
        samples(rows, f"index, timestamp, {COLUMNS}")


def test_devices_that_take_turns_show_without_any_time():
    with pytest.raises(InputError, match="take turns among 2 levels"):
        samples([row for pair in zip(BUSY, IDLE, strict=True) for row in pair], COLUMNS)


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(
    ("stamp", "pace_s"),
    [
        (in_ms, 1),
        (in_ms, 0.02),
        (in_seconds, 0.5),
        (in_seconds, 0.3),
        (in_seconds, 0.1),
        (in_minutes, 5),
        (lambda seconds: int(seconds), 0.25),
        (lambda seconds: seconds % 40, 1),
    ],
)
def test_one_device_is_read_whole_however_coarse_its_times(stamp, pace_s, is_random):
    for seed in range(5):
        held = np.repeat(uses(22, seed, is_random), 11)[:240]
        assert len(samples(rows_of([readings(held, seed=seed)], stamp, pace_s)).power_w) == 240
        # A load that jumps at every row needs the index to show that it is one device's.
        rows = rows_of([readings(uses(240, seed, is_random), seed=seed)], stamp, pace_s)
        assert len(samples([f"0, {row}" for row in rows], f"gpu, ts, {COLUMNS}").power_w) == 240


def test_one_devices_rows_may_be_in_any_order_or_have_no_times():
    rows = rows_of([readings(uses(240, is_random=True))])
    by_use = sorted(rows, key=lambda row: row.split(", ")[2])
    for order in (rows[::-1], by_use, rows[120:] + rows[:120]):
        assert len(samples(order).power_w) == 240
    assert len(samples(readings(np.arange(240) % 4 * 30), COLUMNS).power_w) == 240


def test_one_uuid_settles_that_a_log_is_of_one_device():
    rows = [f"GPU-1, {row}" for row in rows_of([BUSY, TWIN])]
    assert len(samples(rows, f"uuid, timestamp, {COLUMNS}").power_w) == 120


@pytest.mark.parametrize(
    ("heading", "cells"), [("serial", ("b1", "b1")), ("uuid, GPU_I_ID", ("GPU-1, 1", "GPU-1, 2"))]
)
def test_a_serial_or_uuid_that_several_devices_share_settles_nothing(heading, cells):
    rows = [f"{cells[n % 2]}, {row}" for n, row in enumerate(rows_of([BUSY, IDLE]))]
    with pytest.raises(InputError, match="several devices"):
        samples(rows, f"{heading}, timestamp, {COLUMNS}")


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("model_name", ("llama", "qwen", "phi")),
        ("uuid, server", ("GPU-1, vllm", "GPU-1, sglang")),
        ("epoch", (5, 10, 15, 20, 25, 30)),
    ],
)
def test_a_column_about_the_load_is_not_taken_for_devices_or_times(heading, cells):
    rows = [f"{cells[n * len(cells) // 60]}, {row}" for n, row in enumerate(BUSY)]
    assert len(samples(rows, f"{heading}, {COLUMNS}").power_w) == 60


NVIDIA_DMON = """\
# gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk
# Idx      W      C      C      %      %    MHz    MHz
    0     61     30      -      0      0   1215    210
    {}    280     60      -     98     40   1215   1410
"""
DCGM_DMON = """\
#Entity   POWER   GPUTL
ID         W
GPU 0     61.000  0
GPU {}    280.000 98
"""


@pytest.mark.parametrize(("log", "use"), [(NVIDIA_DMON, "sm"), (DCGM_DMON, "gputl")])
def test_dmons_log_is_read_if_it_is_of_one_device(log, use):
    found = samples([], log.format(0))
    assert (found.power_w.tolist(), found.features[use].tolist()) == ([61, 280], [0, 98])
    with pytest.raises(InputError, match="several devices"):
        samples([], log.format(1))


def test_a_logs_cells_may_have_other_units_than_its_headings():
    found = samples(["0.06 kW,0%,900 MHz", "300000 mW,95%,1.4 GHz"], "power,use,clock")
    assert found.power_w.tolist() == [60, 300]
    assert [feature.tolist() for feature in found.features.values()] == [[0, 95], [900, 1400]]
    assert samples(["300 W,1", "0.2,2"], "Power (kW),use").power_w.tolist() == [300, 200]
    table = PowerTable(b"use,clock (GHz)\n50%,1.2\n", "new", ["use"])
    assert [*map(list, table.columns(["use_pct", "clock_mhz"]).values())] == [[50], [1200]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["60 W,1", "40 GiB,2"], "line 3, column power: '40 GiB': GiB measures memory"),
        (["60,1 GHz", "70,900"], "column clock: some cells are in GHz, and others have no unit"),
    ],
)
def test_a_unit_that_does_not_fit_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        samples(rows, "power,clock")
