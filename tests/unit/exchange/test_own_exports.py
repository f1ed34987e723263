"""`analyze` and `import` read a run's own files as the run read them."""

import json
import shutil

import pytest

from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.exchange.importers.tool_sources import read_again
from tests.support.builders import at, record_line
from tests.support.tool_results import points, source

TENANTS = ("tenant-1", "tenant-2")
# Each level, AIPerf's name for its phase, and when its first request is due.
LEVELS = {"trial1_poisson0.6": ("scheduled1", 3), "trial2_poisson0.6": ("scheduled2", 21)}


@pytest.fixture
def batch(tmp_path):
    """Write a run's files for two open loops of 10 s, whose requests all come within 2 s."""
    for tenant in TENANTS:
        (export := tmp_path / "load-1" / "export" / tenant).mkdir(parents=True)
        records = b""
        for number, (level, (phase, first_s)) in enumerate(LEVELS.items()):
            due_s = [first_s + each for each in range(3)]
            level_records = b"".join(record_line(f"{tenant}/{each}", each, phase) for each in due_s)
            times = {"start_ns": at(20 * number), "end_ns": at(20 * number + 10)}
            phase_file = times | {"duration_s": 10, "sent": 3, "due_ns": list(map(at, due_s))}
            (folder := tmp_path / "load-1" / "phases" / level / tenant).mkdir(parents=True)
            (folder / "profile_export.jsonl").write_bytes(level_records)
            (folder / "phase.json").write_text(json.dumps(phase_file))
            records += level_records
        (export / "profile_export.jsonl").write_bytes(records)
        phases = [{"name": name, "type": "constant", "rate": 1} for name, _ in LEVELS.values()]
        summary = {"input_config": {"phases": phases}}
        (export / "profile_export_aiperf.json").write_text(json.dumps(summary))
    return tmp_path / "load-1"


@pytest.mark.parametrize(
    ("place", "phase"),
    [
        ("export", ["--phase", "trial2_poisson0.6"]),
        ("export", ["--phase", "scheduled2"]),
        ("phases/trial2_poisson0.6", []),
    ],
)
def test_analyze_gives_the_runs_figures(cotenant, batch, place, phase):
    folders = [batch / place / tenant for tenant in TENANTS]
    result = json.loads(cotenant("analyze", *folders, *phase, "--format", "json")[1])
    files = {str(path): path.read_bytes() for path in batch.glob("phases/trial2*/*/*")}
    stored = point_values([parse_phase(files, tenant, 3) for tenant in TENANTS]).point
    assert (result["window_s"], result["tokens_per_s"]) == (10, 6 * 3 / 10)
    shared = result.keys() & stored.keys()
    assert {name: result[name] for name in shared} == {name: stored[name] for name in shared}


def test_analyze_lists_the_levels(cotenant, batch):
    assert ", ".join(LEVELS) in cotenant("analyze", batch / "export" / "tenant-1")[2]


@pytest.mark.parametrize("place", [".", "export", "phases"])
def test_import_gives_each_level_once(batch, place):
    found = [
        (p["arrival"], p["load"], p["trial"], p["tokens_per_s"]) for p in points(batch / place)
    ]
    assert found == [("poisson", 0.6, 1, 1.8), ("poisson", 0.6, 2, 1.8)]


def test_the_stored_files_read_the_same(batch, tmp_path):
    first = source(batch)
    for name, path in first.entries[0].files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / name)
    assert read_again("aiperf", first.options, tmp_path.joinpath).digest == first.digest


def test_an_open_loop_without_its_schedule_is_refused(cotenant, batch):
    shutil.rmtree(batch / "phases")
    code, _, stderr = cotenant("analyze", batch / "export" / "tenant-1", "--phase", "scheduled1")
    assert (code, "folder phases" in stderr) == (2, True)
