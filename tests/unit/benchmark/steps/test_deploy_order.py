"""Tenants start one after another, and the load pod starts while the first one loads."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from cotenant.benchmark.steps.deploy import deploy_tenants
from tests.support.builders import ATTEMPT, gpu_plan


def recording_attempt(events, is_measured=False):
    collector = SimpleNamespace(call=lambda action, name, anew: events.append(f"{action} {name}"))
    pods = SimpleNamespace(
        agent=lambda part: nullcontext(collector),
        await_ready=lambda tenant, on_poll: events.append(f"ready {tenant}"),
    )
    plan = gpu_plan(share=[0.45, 0.55])
    row = SimpleNamespace(valid_levels=lambda: set(plan.levels if is_measured else []))
    run = SimpleNamespace(
        row=row, cluster=SimpleNamespace(nodes=list, volume_claim=lambda *_: None)
    )
    return SimpleNamespace(plan=plan, identity=ATTEMPT, pods=pods, job=run)


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_tenant_waits_for_the_one_before_and_the_load_pod_starts_meanwhile(is_measured):
    events = []
    deploy_tenants(
        recording_attempt(events, is_measured), lambda part, _: events.append(f"create {part}")
    )
    assert events == [
        "mark tenant-2",
        "create tenant-2",
        *([] if is_measured else ["create load"]),
        "ready tenant-2",
        "mark tenant-1",
        "create tenant-1",
    ]
