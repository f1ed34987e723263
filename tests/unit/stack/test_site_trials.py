"""What `doctor` concludes where a trial pod neither fails nor starts."""

from uuid import uuid4

import pytest

from cotenant.cluster.node_settings import Switch
from cotenant.cluster.trial_pods import TrialTimeoutError
from cotenant.errors import CotenantError
from cotenant.stack import site_trials
from tests.support.builders import gpu_plan


@pytest.mark.parametrize(
    ("error", "result", "state"),
    [
        (TrialTimeoutError("the trial pod did not start in 300 s"), "warning", "not tried"),
        (CotenantError("a pod sees no GPU"), "failed", "not ready"),
    ],
)
def test_a_slow_image_is_not_taken_for_a_node_without_gpus(monkeypatch, error, result, state):
    def fail(*_):
        raise error

    monkeypatch.setattr(site_trials, "read_gpus", fail)
    monkeypatch.setattr(site_trials, "try_load_pod", fail)
    monkeypatch.setattr(site_trials, "why_load_stays", lambda *_: None)
    monkeypatch.setattr(site_trials, "planned_switch", lambda *_: Switch())
    plan = gpu_plan("mps")
    trials = site_trials.SiteTrials(None, plan.site, uuid4(), lambda _: None)
    rows = trials.own_pods(plan, [])
    assert [(row.check, row.result) for row in rows] == [("GPUs", result), ("load", result)]
    assert trials.mode("mps", plan).state == state
