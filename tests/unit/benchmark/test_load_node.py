import time
from types import SimpleNamespace

import pytest

from tests.support.builders import ATTEMPT, gpu_plan


@pytest.mark.parametrize(("node", "offset_s"), [("example-gpu-node", None), ("another", 90)])
def test_the_clocks_are_compared_only_when_the_load_runs_on_another_node(node, offset_s):
    from cotenant.benchmark.steps.load import note_load_node

    def agent(ahead_s):
        return SimpleNamespace(call=lambda action: {"time_ns": time.time_ns() + ahead_s * 10**9})

    noted = {}
    row = SimpleNamespace(
        note_load_node=lambda number, node, **clock: noted.update(clock, node=node)
    )
    pods = SimpleNamespace(live_pod=lambda part: {"spec": {"nodeName": node}})
    attempt = SimpleNamespace(
        plan=gpu_plan(), identity=ATTEMPT, pods=pods, run=SimpleNamespace(row=row)
    )
    note_load_node(attempt, agent(100), agent(10))
    assert noted.pop("node") == node
    assert (round(noted["clock_offset_ms"] / 1000) if noted else None) == offset_s
