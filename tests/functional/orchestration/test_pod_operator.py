import json
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
from kubernetes.client import ApiClient

from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.common.errors import CotenantError, CutOffError
from tests.support.builders import ATTEMPT, plan


def replacing(text, by):
    return lambda manifest: json.loads(json.dumps(manifest).replace(text, by))


def operator_for(step, existing_pod=None):
    """Return an operator whose cluster is in memory, with the lists of sent and saved pods."""
    from cotenant.orchestration.pod_operator import StartPodsOperator

    sent, saved = [], []
    private = SimpleNamespace(resolve_placeholders=replacing("a-placeholder", "a-secret"))
    cluster = SimpleNamespace(pod=lambda *_: existing_pod, private=private)
    attempt = SimpleNamespace(
        plan=plan(),
        job=SimpleNamespace(cluster=cluster),
        require_current=lambda: None,
        save_manifest=lambda _, manifest: saved.append(manifest),
    )
    operator = StartPodsOperator(
        task_id="start", enter_attempt=lambda _: nullcontext(attempt), step=step
    )
    operator.hook = SimpleNamespace(is_in_cluster=False)
    operator.client = SimpleNamespace(
        api_client=ApiClient(), create_namespaced_pod=lambda body, **_: sent.append(body)
    )
    return operator, sent, saved


def start_load_pod(_, create):
    pod = load_pod(plan(), ATTEMPT)
    pod["spec"]["containers"][0]["args"] = ["a-placeholder", "{{ conn.x.password }}"]
    create("load", pod)


def test_a_pod_is_sent_with_its_private_values_and_saved_without_them():
    operator, sent, saved = operator_for(start_load_pod)
    operator.execute({})
    [[sent_args], [saved_args]] = (
        [pod["spec"]["containers"][0]["args"] for pod in pods] for pods in (sent, saved)
    )
    assert sent_args == ["a-secret", "{{ conn.x.password }}"]
    assert saved_args == ["a-placeholder", "{{ conn.x.password }}"]


def test_a_pod_that_the_attempt_has_already_is_not_started_again():
    operator, sent, _ = operator_for(start_load_pod, existing_pod={"kind": "Pod"})
    with pytest.raises(CotenantError):
        operator.execute({})
    assert sent == []


def test_sigterm_cuts_off_a_step_even_if_the_step_catches_errors():
    def step(attempt, create):
        with suppress(Exception):
            operator.on_kill()
        start_load_pod(attempt, create)

    operator, sent, _ = operator_for(step)
    with pytest.raises(CutOffError):
        operator.execute({})
    assert sent == []


def test_sigterm_before_the_step_keeps_it_from_starting():
    operator, sent, _ = operator_for(start_load_pod)
    operator.on_kill()
    with pytest.raises(CutOffError):
        operator.execute({})
    assert sent == []
