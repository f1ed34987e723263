"""Runs a benchmark, then a power run that splits its energy by tenant. The watts are simulated."""

import threading
import time
from contextlib import contextmanager

import pytest

from tests.gpu.nvml_view import made_up_power_w
from tests.support.gpu_stack import TINY
from tests.support.power_jobs import job_rows

pytestmark = pytest.mark.long
POWER_RUN = {"site": "rapl", "idle_s": 4, "stress_s": 4, "rest_s": 1, "row_s": 0.4}
POWER_RUN |= {"loads": ["compute", "memory", "mixed"], "duty_cycles": [30, 60, 100]}
POWER_RUN |= {"abs_trainers": ["linear", "clock_aware"], "dyn_trainers": ["linear"]}
PACKAGE_W, RANGE_UJ = 80, 10**9


@contextmanager
def fake_powercap(folder):
    """Yield a fake sysfs folder with one RAPL package that draws a constant `PACKAGE_W`.

    Its energy counter wraps several times in a run.
    """
    zone, stop = folder / "powercap/intel-rapl/intel-rapl:0", threading.Event()
    zone.mkdir(parents=True)
    (zone / "name").write_text("package-0\n")
    (zone / "max_energy_range_uj").write_text(f"{RANGE_UJ}\n")

    def count():
        while not stop.wait(0.02):
            (zone / "next").write_text(f"{round(PACKAGE_W * 1e6 * time.monotonic()) % RANGE_UJ}\n")
            (zone / "next").replace(zone / "energy_uj")

    threading.Thread(target=count, daemon=True).start()
    try:
        yield str(folder)
    finally:
        stop.set()


@pytest.fixture
def metered(stack, tmp_path):
    stack.gpu.power_follows_load = True
    with fake_powercap(tmp_path / "devices") as path:
        stack.copy_site("rapl", power={"rapl": True, "rapl_path": path})
        yield stack
    stack.gpu.power_follows_load = False
    (stack.home / "templates/sites/rapl.yaml").unlink()


def test_a_later_power_run_reads_rapl_in_its_pod_and_splits_an_earlier_benchmark(metered):
    run = metered.trigger("bench_hami", **TINY)
    # On a busy machine its point may be flagged, which does not affect the energy.
    run.ending()
    [point] = run.stored("points")
    power_run = metered.trigger("power_model", **POWER_RUN)
    assert power_run.ending() == "success", job_rows(power_run)[0]["failure"]
    job_id = job_rows(power_run)[0]["job_id"]

    rows = [row for row in job_rows(power_run, "power_samples") if row["name"] == "package"]
    first, *_, last = sorted(rows, key=lambda row: row["sampled_at"])
    joules, seconds = (
        last["energy_counter_j"] - first["energy_counter_j"],
        last["sampled_at"] - first["sampled_at"],
    )
    assert joules > 2 * RANGE_UJ / 1e6
    assert joules / seconds.total_seconds() == pytest.approx(PACKAGE_W, rel=0.05)

    parts = {row["tenant"] or row["part"]: row for row in run.stored("tenant_energy")}
    assert sum(row["energy_j"] or 0 for row in parts.values()) == pytest.approx(point["energy_j"])
    idle = parts["idle"]
    assert idle["model_job_id"] == job_id
    assert idle["power_mean_w"] == pytest.approx(made_up_power_w(0, 0, 1410), rel=0.1)
    assert idle["predicted_power_w"] == pytest.approx(point["power_mean_w"], rel=0.2)
    assert min(parts[name]["energy_pct"] for name in ("tenant-1", "tenant-2")) > 10
