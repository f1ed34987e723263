"""The trigger with which `size_fleet` waits for its study."""

import pytest

from tests.functional.orchestration.test_lease_trigger import events_of


@pytest.mark.parametrize("last_state", ["success", "failed", None])
def test_the_trigger_fires_once_the_run_has_ended_or_is_deleted(monkeypatch, last_state):
    from cotenant.orchestration import waiting

    history = ["queued", "running", last_state, "never looked at"]

    def count(dag_id, run_ids, states):
        assert (dag_id, run_ids) == ("compare_modes", ["one"])
        return int(history.pop(0) in states)

    monkeypatch.setattr(waiting, "_POLL_S", 0)
    monkeypatch.setattr(waiting.RuntimeTaskInstance, "get_dr_count", count)
    path, values = waiting.RunGoneTrigger("compare_modes", "one").serialize()
    assert path == "cotenant.orchestration.waiting.RunGoneTrigger"
    assert (events_of(waiting.RunGoneTrigger(**values)), len(history)) == (["one"], 1)
