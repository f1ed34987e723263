"""The NVML source, through the real binding, on the stand-in library."""

import itertools
import time
from types import SimpleNamespace

import pytest
from nvml_source import NvmlSource
from sources import GPU_CEILINGS, Missing

from tests.gpu import nvml_stub
from tests.gpu.nvml_stub import Gpu, MigInstance, Process

MARKERS = {"a": "/m/t-1", "b": "/m/t-10"}
MOUNTS = {10: "/m/t-1", 11: "/m/t-1", 20: "/m/t-10", 30: "/elsewhere"}
LIMIT = {"power_limit_w": 400}
UNSUPPORTED, LOST = "NVML: Not Supported", "NVML: GPU is lost"
NOT_AVAILABLE = "NVML: value not available"


@pytest.fixture
def watch(stub, tmp_path):
    """A function that makes a source. By default its samples are one second apart."""
    for pid, mount in MOUNTS.items():
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/mountinfo").write_text(f"1 2 3:4 /x {mount} rw - ext4 /dev/x rw\n")

    def start(*gpus, markers=MARKERS, clock=None, **options):
        stub.write(gpus)
        devices = {gpu.uuid: f"gpu{index}" for index, gpu in enumerate(gpus)}
        return NvmlSource(
            devices, markers, tmp_path, clock or itertools.count().__next__, **options
        )

    return start


def rows(source, device="gpu0"):
    return {each.tenant: each for each in source.sample() if each.device == device}


def reasons(reading):
    return {name: each.reason for name, each in reading.values.items() if isinstance(each, Missing)}


def tenant_values(found):
    return {
        tenant: (row.values["gpu_memory_used_mib"], row.values["sm_utilization_pct"])
        for tenant, row in found.items()
        if tenant
    }


def test_a_cards_readings_are_in_the_columns_units(watch):
    gpu = Gpu("GPU-0", power_w=251.5, utilization_pct=80, memory_utilization_pct=30)
    gpu.processes, gpu.clock_event_mask = [Process(30, 1000)], 0x24
    source = watch(gpu)
    values = rows(source)[None].values
    assert values.keys() == GPU_CEILINGS.keys()
    del values["energy_j"]
    assert values == {
        "utilization_pct": 80,
        "memory_utilization_pct": 30,
        "gpu_memory_used_mib": 1000,
        "power_w": 251.5,
        "sm_clock_mhz": 1410,
        "memory_clock_mhz": 1215,
        "temperature_c": 40,
        "clock_event_mask": 0x24,
    }
    assert source.describe() == {
        "gpu_driver": "580.65.06",
        "cuda_driver": "13.0",
        "gpu_product": "NVIDIA A100-SXM4-40GB",
        "nvml": "13.580.65.06",
    }


def test_energy_is_counted_once_a_card_however_many_share_it(watch, stub, monkeypatch):
    tenants = [Process(pid, 100) for pid in MOUNTS]
    source = watch(Gpu("GPU-0", power_w=0, processes=tenants))
    before = list(source.sample())
    now_ns = time.time_ns()
    for seconds, power_w in ((-10, 300), (0, 0)):
        clock = SimpleNamespace(time_ns=[now_ns + seconds * 10**9].pop)
        monkeypatch.setattr(nvml_stub, "time", clock)
        stub.write([Gpu("GPU-0", power_w=power_w, processes=tenants)])
    start_j, end_j = (
        sum(each.values.get("energy_j", 0) for each in readings)
        for readings in (before, source.sample())
    )
    assert end_j - start_j == pytest.approx(3000, abs=0.01)


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        ("UtilizationRates", ["utilization_pct", "memory_utilization_pct"]),
        ("MemoryInfo", ["gpu_memory_used_mib"]),
        ("PowerUsage", ["power_w"]),
        ("EnforcedPowerLimit", []),
        ("TotalEnergyConsumption", ["energy_j"]),
        ("ClockInfo", ["sm_clock_mhz", "memory_clock_mhz"]),
        ("Temperature", ["temperature_c"]),
        ("CurrentClocks", ["clock_event_mask"]),
        ("MigMode", []),
    ],
)
def test_an_unsupported_call_leaves_only_its_own_columns_missing(watch, function, columns):
    source = watch(Gpu("GPU-0", failing={f"nvmlDeviceGet{function}": nvml_stub.NOT_SUPPORTED}))
    assert reasons(rows(source)[None]) == dict.fromkeys(columns, UNSUPPORTED)


@pytest.mark.parametrize(
    ("state", "column", "reason"),
    [
        ({"utilization_pct": 101}, "utilization_pct", "impossible reading: 101"),
        ({"utilization_pct": 2**32 - 1}, "utilization_pct", NOT_AVAILABLE),
        ({"memory_utilization_pct": 255}, "memory_utilization_pct", "impossible reading: 255"),
        ({"power_w": 900}, "power_w", "impossible reading: 900.0"),
        ({"power_w": 9000, "power_limit_w": 0}, "power_w", "impossible reading: 9000.0"),
        ({"power_w": (2**32 - 1) / 1000}, "power_w", NOT_AVAILABLE),
        ({"temperature_c": 511}, "temperature_c", "impossible reading: 511"),
        ({"temperature_c": 2**32 - 1}, "temperature_c", NOT_AVAILABLE),
        ({"sm_clock_mhz": 65535}, "sm_clock_mhz", "impossible reading: 65535"),
        ({"clock_event_mask": 2**64 - 1}, "clock_event_mask", NOT_AVAILABLE),
        (
            {"processes": [Process(30, 50_000)]},
            "gpu_memory_used_mib",
            "impossible reading: 50000 of 40960 MiB",
        ),
    ],
)
def test_an_impossible_reading_is_missing(watch, state, column, reason):
    source = watch(Gpu("GPU-0"), Gpu("GPU-1", **state))
    assert reasons(rows(source, "gpu1")[None]) == {column: reason}


def test_a_brief_overshoot_of_the_power_limit_is_kept(watch):
    assert rows(watch(Gpu("GPU-0", power_w=450)))[None].values["power_w"] == 450


def test_an_older_driver_is_asked_by_the_older_calls(watch):
    newer = ["TemperatureV", "CurrentClocksEventReasons", "MemoryInfo_v2"]
    failing = {f"nvmlDeviceGet{name}": nvml_stub.FUNCTION_NOT_FOUND for name in newer}
    row = rows(watch(Gpu("GPU-0", failing=failing, reserved_mib=300)))[None]
    assert (reasons(row), row.values["gpu_memory_used_mib"]) == ({}, 300)


def test_a_tenant_is_charged_the_sum_of_its_own_processes_and_no_others(watch):
    absent_from_proc = Process(99, 700, 9)
    processes = [
        Process(10, 1000, 20),
        Process(11, 500, 15, graphics=True),
        Process(20, 2000),
        Process(30, 300, 5),
        absent_from_proc,
    ]
    found = rows(watch(Gpu("GPU-0", processes=processes)))
    assert tenant_values(found) == {"a": (1500, 35), "b": (2000, 0)}
    assert sorted(found[None].details["processes"], key=lambda each: each["pid"]) == [
        {"pid": 10, "tenant": "a", "memory_mib": 1000, "sm_pct": 20, "mps": False},
        {"pid": 11, "tenant": "a", "memory_mib": 500, "sm_pct": 15, "mps": False},
        {"pid": 20, "tenant": "b", "memory_mib": 2000, "sm_pct": 0, "mps": False},
        {"pid": 30, "tenant": None, "memory_mib": 300, "sm_pct": 5, "mps": False},
        {"pid": 99, "tenant": None, "memory_mib": 700, "sm_pct": 9, "mps": False},
    ]


def test_without_device_rows_only_tenants_are_reported(watch):
    assert set(rows(watch(Gpu("GPU-0", processes=[Process(10, 9)]), device_rows=False))) == {"a"}


def test_an_mps_client_is_counted_once_and_its_use_is_unknown_not_zero(watch):
    in_both_lists = [Process(20, 2000), Process(20, 2000, mps=True)]
    [(memory_mib, sm_pct)] = tenant_values(
        rows(watch(Gpu("GPU-0", processes=in_both_lists)))
    ).values()
    assert memory_mib == 2000
    assert "under MPS" in sm_pct.reason


@pytest.mark.parametrize(
    ("second", "failing", "expected"),
    [
        (Process(11, 1), {}, (101, 0)),
        (Process(11, None, 5), {}, (Missing(NOT_AVAILABLE), 5)),
        (Process(11, 1, 4000), {}, (101, Missing("impossible reading: 4000"))),
        (Process(11, 1), {"nvmlDeviceGetMPS": 3, "nvmlDeviceGetGraphics": 3}, (101, 0)),
    ],
)
def test_a_tenants_sum_is_missing_only_if_a_part_is(watch, second, failing, expected):
    source = watch(Gpu("GPU-0", processes=[Process(10, 100), second], failing=failing))
    assert tenant_values(rows(source)) == {"a": expected}


def test_a_list_of_processes_that_fails_in_part_is_missing(watch):
    failing = {"nvmlDeviceGetMPS": nvml_stub.UNKNOWN}
    found = rows(watch(Gpu("GPU-0", processes=[Process(10, 100)], failing=failing)))
    assert list(found) == [None]
    assert found[None].details == LIMIT | {"missing": {"processes": "NVML: Unknown Error"}}


def test_without_markers_no_process_is_asked_about(watch):
    failing = {"nvmlDeviceGetComputeRunning": nvml_stub.UNKNOWN}
    source = watch(Gpu("GPU-0", processes=[Process(10, 100)], failing=failing), markers={})
    assert [(each.tenant, each.details) for each in source.sample()] == [(None, LIMIT)]


def test_processes_are_surveyed_once_a_second(watch):
    ticks = (tick / 10 for tick in range(21))
    source = watch(Gpu("GPU-0", processes=[Process(10, 100)]), clock=ticks.__next__)
    assert [tick for tick in range(21) if "a" in rows(source)] == [0, 10, 20]


@pytest.mark.parametrize("privileged", [False, True])
def test_under_mig_utilization_is_missing_and_memory_comes_from_the_instances(watch, privileged):
    instances = [
        MigInstance("MIG-1", 42, 19968, [Process(10, 1000, 50)]),
        MigInstance("MIG-2", 14, 4864, [Process(20, 200)]),
    ]
    found = rows(watch(Gpu("GPU-0", mig_instances=instances, mig_monitor=privileged)))
    card = found[None]
    assert reasons(card) == {"utilization_pct": UNSUPPORTED, "memory_utilization_pct": UNSUPPORTED}
    assert card.values["gpu_memory_used_mib"] == 1200
    assert card.details["mig_instances"] == [
        {"uuid": "MIG-1", "sms": 42, "memory_mib": 19968, "memory_used_mib": 1000},
        {"uuid": "MIG-2", "sms": 14, "memory_mib": 4864, "memory_used_mib": 200},
    ]
    assert [each["sm_pct"] for each in card.details["processes"]] == [None, None]
    assert [found[tenant].values["gpu_memory_used_mib"] for tenant in "ab"] == [1000, 200]
    assert reasons(found["a"]) == {"sm_utilization_pct": UNSUPPORTED}


def test_an_xid_is_reported_once_on_its_own_card_even_before_the_first_sample(watch, stub):
    source = watch(Gpu("GPU-x", xids=[13]), Gpu("GPU-y"), clock=lambda: 0)
    stub.write([Gpu("GPU-x", xids=[13]), Gpu("GPU-y", xids=[31, 43])])
    assert [each.details.get("xids") for each in source.sample()] == [None, [31, 43]]
    stub.write([Gpu("GPU-x", xids=[13, 13]), Gpu("GPU-y", xids=[31, 43])])
    assert [each.details.get("xids") for each in source.sample()] == [[13], None]


def test_a_card_whose_xids_cannot_be_watched_says_so(watch):
    failing = {"nvmlDeviceRegisterEvents": nvml_stub.NOT_SUPPORTED}
    row = rows(watch(Gpu("GPU-0", failing=failing), markers={}))[None]
    assert (row.details, reasons(row)) == (LIMIT | {"missing": {"xids": UNSUPPORTED}}, {})


def test_a_lost_gpu_keeps_its_rows_and_does_not_affect_the_others(watch, stub):
    source = watch(Gpu("GPU-z", processes=[Process(10, 100)]), Gpu("GPU-1"))
    assert reasons(rows(source)["a"]) == {}
    stub.write([Gpu("GPU-z", xids=[79], failing={"nvml": nvml_stub.GPU_IS_LOST}), Gpu("GPU-1")])
    lost, tenant, other = source.sample()
    assert (reasons(lost), lost.details["xids"]) == (dict.fromkeys(GPU_CEILINGS, LOST), [79])
    assert reasons(tenant) == {"gpu_memory_used_mib": LOST, "sm_utilization_pct": LOST}
    assert reasons(other) == {}


@pytest.mark.parametrize(
    ("function", "code", "reason"),
    [
        ("nvmlInit", nvml_stub.DRIVER_NOT_LOADED, "NVML: Driver Not Loaded"),
        ("nvmlDeviceGetHandle", nvml_stub.NOT_FOUND, "NVML: Not Found"),
    ],
)
def test_a_gpu_that_is_absent_at_first_is_looked_for_again(watch, stub, function, code, reason):
    source = watch(Gpu("GPU-0", failing={function: code}))
    assert reasons(rows(source)[None]) == dict.fromkeys(GPU_CEILINGS, reason)
    stub.write([Gpu("GPU-0")])
    assert reasons(rows(source)[None]) == {}


def test_only_a_process_of_no_tenant_is_named(watch, tmp_path):
    for pid in (10, 30):
        (tmp_path / f"{pid}/cmdline").write_text("/opt/bin/train\0--secret\0")
    found = rows(watch(Gpu("GPU-0", processes=[Process(10, 1000), Process(30, 300)])))
    names = {each["pid"]: each.get("name") for each in found[None].details["processes"]}
    assert names == {10: None, 30: "train"}
