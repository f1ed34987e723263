"""The load pod's node is recorded, with its clock's offset if it is not the tenants' node."""

import time
from types import SimpleNamespace

import pytest

from cotenant.benchmark.steps.load import record_load_node
from tests.support.builders import gpu_plan


@pytest.mark.parametrize(("node", "offset_s"), [("example-gpu-node", None), ("another", 90)])
def test_the_clocks_are_compared_only_when_the_load_runs_on_another_node(node, offset_s):
    def agent(ahead_s):
        return SimpleNamespace(call=lambda action: {"time_ns": time.time_ns() + ahead_s * 10**9})

    recorded = {}
    row = SimpleNamespace(
        record_load_node=lambda number, node, **clock: recorded.update(clock, node=node)
    )
    pods = SimpleNamespace(live_pod=lambda part: {"spec": {"nodeName": node}})
    attempt = SimpleNamespace(plan=gpu_plan(), number=1, pods=pods, job=SimpleNamespace(row=row))
    record_load_node(attempt, agent(100), agent(10))
    assert recorded.pop("node") == node
    assert (round(recorded["clock_offset_ms"] / 1000) if recorded else None) == offset_s
