"""What `discover` and `doctor` conclude where a trial pod neither fails nor starts."""

from types import SimpleNamespace
from uuid import uuid4

import pytest

from cotenant.common.errors import CotenantError
from cotenant.kube.node.plugins import NodePlatform
from cotenant.kube.node.settings import Switch
from cotenant.kube.trial_pods import TrialTimeoutError
from cotenant.stack.site_setup import discovery, site_doctor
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

    monkeypatch.setattr(site_doctor, "read_gpus", fail)
    monkeypatch.setattr(site_doctor, "try_load_pod", fail)
    monkeypatch.setattr(site_doctor, "why_load_stays", lambda *_: None)
    monkeypatch.setattr(site_doctor, "planned_switch", lambda *_: Switch())
    plan = gpu_plan("mps")
    trials = site_doctor.SiteTrials(None, plan.site, uuid4(), lambda _: None)
    rows = trials.check_site(plan, [])
    assert [(row.check, row.result) for row in rows] == [("GPUs", result), ("load", result)]
    assert trials.mode("mps", plan).state == state


def test_discover_does_not_go_on_to_a_more_privileged_way_after_a_timeout(monkeypatch):
    tried = []

    def time_out(_, site):
        tried.append(site.gpu_access)
        raise TrialTimeoutError("the trial pod did not start in 300 s")

    monkeypatch.setattr(discovery, "require_plain_pod", lambda *_: tried.append("no GPU"))
    monkeypatch.setattr(discovery, "read_gpus", time_out)
    monkeypatch.setattr(discovery, "recognise", lambda *_: NodePlatform("kubernetes", "plugin"))
    monkeypatch.setattr(discovery, "_require_usable", lambda *_: None)
    cluster = SimpleNamespace(
        node=lambda name: {"metadata": {"name": name}}, pods_on=list, exists=lambda _: False
    )
    with pytest.raises(CotenantError, match=r"not known whether .* gpu_access: variable,"):
        discovery.discover_site("gpu-7", {}, lambda _: cluster)
    assert tried == ["no GPU", "variable"]
