from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support.builders import ATTEMPT, gpu_plan


def attempt_that_notes(events, is_measured=False):
    collector = SimpleNamespace(call=lambda action, name, anew: events.append(f"{action} {name}"))
    pods = SimpleNamespace(
        agent=lambda part: nullcontext(collector),
        await_ready=lambda tenant, on_poll: events.append(f"ready {tenant}"),
    )
    plan = gpu_plan(share=[0.45, 0.55])
    row = SimpleNamespace(sound_levels=lambda: set(plan.levels if is_measured else []))
    run = SimpleNamespace(
        row=row, cluster=SimpleNamespace(nodes=list, volume_claim=lambda *_: None)
    )
    return SimpleNamespace(plan=plan, identity=ATTEMPT, pods=pods, run=run)


def noting_deletions(operator, events):
    operator.client = SimpleNamespace(
        delete_namespaced_pod=lambda name, namespace: events.append(f"delete {namespace}/{name}")
    )
    return operator


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_tenant_waits_for_the_one_before_and_the_load_pod_starts_meanwhile(is_measured):
    from cotenant.orchestration.operators import DeployTenantsOperator

    events = []
    DeployTenantsOperator(task_id="deploy").work(
        attempt_that_notes(events, is_measured), lambda part, _: events.append(f"create {part}")
    )
    assert events == [
        "mark tenant-2",
        "create tenant-2",
        *([] if is_measured else ["create load"]),
        "ready tenant-2",
        "mark tenant-1",
        "create tenant-1",
    ]


def test_sigterm_deletes_the_tenant_that_is_awaited_and_not_the_load_pod():
    from cotenant.orchestration.operators import DeployTenantsOperator

    events = []
    operator = noting_deletions(DeployTenantsOperator(task_id="deploy"), events)
    attempt = attempt_that_notes([])
    attempt.pods.await_ready = lambda *_: operator.on_kill()

    def create(part, _):
        operator.pod = SimpleNamespace(metadata=SimpleNamespace(name=part, namespace="lab"))

    operator.work(attempt, create)
    assert events == ["delete lab/tenant-2"]


def test_sigterm_in_the_load_deletes_the_pod_that_the_deployment_started(monkeypatch):
    from cotenant.benchmark.steps import deploy as pod_steps
    from cotenant.orchestration.operators import LoadOperator

    events = []
    operator = noting_deletions(LoadOperator(task_id="load"), events)
    attempt = attempt_that_notes([])
    attempt.pods.pod = lambda part: {"metadata": {"name": part, "namespace": "lab"}}
    monkeypatch.setattr(pod_steps, "drive_load", lambda *_: operator.on_kill())

    operator.work(attempt, create=None)
    assert events == ["delete lab/load"]
