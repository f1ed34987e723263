"""Checks that `analyze` and `import` get a run's own metrics from the real AIPerf's files."""

import json

import pytest

from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.point_values import point_values
from tests.support.builders import plan
from tests.support.load_agent import load_agent, urls_of
from tests.support.stub_server import stub_server
from tests.support.tool_results import points

pytestmark = pytest.mark.long


@pytest.fixture
def command_warehouse():
    """Start no Postgres, since `cotenant analyze` needs none."""


@pytest.mark.parametrize("load", [{"rates": [2, 4]}, {"concurrency": [2, 4]}])
def test_analyze_and_import_agree_with_the_run(cotenant, tmp_path, load):
    run_plan, stored = plan(duration_s=3, trials=1, output_tokens=8, **load), {}
    with load_agent(tmp_path, run_plan) as agent, stub_server() as one, stub_server() as other:
        batch = LoadBatch(agent, run_plan, 1)
        batch.start(urls_of(one, other), run_plan.levels)
        batch.warm_up()
        for level in run_plan.levels:
            files = dict(batch.run_level(level))
            loads = [parse_phase(files, each.name, 8) for each in run_plan.tenants]
            stored[level] = point_values(loads, level, run_plan).point
        batch.finish()
    run = tmp_path / "out" / "load-1"
    for (level, point), imported in zip(stored.items(), points(run), strict=True):
        arguments = [*sorted(run.glob("export/*")), "--phase", level.phase, "--format", "json"]
        analyzed = json.loads(cotenant("analyze", *arguments)[1])
        shared = analyzed.keys() & point.keys()
        assert {name: analyzed[name] for name in shared} == {name: point[name] for name in shared}
        assert imported["load"] == level.load
        assert imported["tokens_per_s"] == point["tokens_per_s"] > 0
