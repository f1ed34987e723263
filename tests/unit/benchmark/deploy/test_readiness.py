"""A server is ready only when it completes a request, and a pod that cannot run is given up."""

import socket
from datetime import UTC, datetime

import pytest

from cotenant.benchmark.deploy.readiness import request_to, why_no_answer, why_unanswered
from cotenant.kube.agents import PodConnection
from cotenant.kube.pod_status import fatal_problem, set_up_problem
from tests.support.builders import plan
from tests.support.stub_server import stub_job, stub_server

NOW = datetime(2030, 1, 1, 0, 1, tzinfo=UTC)


def pod(state=None, **status):
    containers = [{"state": state}] if state else []
    return {"metadata": {}, "status": {"containerStatuses": containers, **status}}


def assert_names(message, cause):
    """Assert that the message names the cause, or that there is neither."""
    assert message is None if cause is None else cause in message


def unschedulable(since):
    condition = {
        "reason": "Unschedulable",
        "message": "Insufficient cpu",
        "lastTransitionTime": since,
    }
    return pod(conditions=[condition])


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (None, "deleted"),
        (pod({"terminated": {"reason": "OOMKilled", "exitCode": 137}}), "out of memory"),
        (pod({"terminated": {"reason": "Completed", "exitCode": 0}}), "code 0"),
        (
            pod({"waiting": {"reason": "ImagePullBackOff", "message": "m"}}),
            "pulled: m",
        ),
        (pod({"waiting": {"reason": "CrashLoopBackOff", "message": "m"}}), "crashing: m"),
        (pod(phase="Failed", reason="Evicted", message="m"), "(Evicted): m"),
        (unschedulable("2030-01-01T00:00:00Z"), "unschedulable: Insufficient cpu"),
        (unschedulable("2030-01-01T00:00:55Z"), None),
        (pod({"waiting": {"reason": "ContainerCreating"}}), None),
        (pod({"running": {}}), None),
        (pod(), None),
    ],
)
def test_a_pod_that_cannot_run_is_distinguished_from_a_slow_one(status, cause):
    assert_names(fatal_problem(status, NOW), cause)


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ({}, None),
        ({"hangs": True}, "no answer"),
        ({"fails": lambda _: True}, "HTTP 500"),
        ({"tokens": 0}, "no tokens"),
    ],
)
def test_only_a_real_completion_is_ready(behaviour, reason):
    with stub_server(**behaviour) as server:
        timeout_s = 0.2 if "hangs" in behaviour else 30
        connection = PodConnection(
            lambda: socket.create_connection(server.server_address), timeout_s
        )
        found = why_no_answer(connection, plan())
    assert_names(found, reason)


@pytest.mark.parametrize("kind", ["embedding", "rerank", "transcription", "batch"])
@pytest.mark.parametrize("reply", [None, '{"data": [], "results": [], "reports": []}', "<html>"])
def test_the_other_kinds_are_ready_only_with_a_result(kind, reply):
    is_job = kind == "batch" and not reply
    with stub_job() if is_job else stub_server(reply_s=0) as server:
        server.whole_reply = reply
        connection = PodConnection(lambda: socket.create_connection(server.server_address), 30)
        found = why_unanswered(connection, kind, request_to("m", kind))
    assert_names(found, reply and "holds no")


@pytest.mark.parametrize(
    ("reason", "second", "cause"),
    [
        ("FailedCreatePodSandBox", 50, "set it up: m"),
        ("FailedMount", 50, "set it up: m"),
        ("FailedMount", 2, None),
        ("Pulling", 50, None),
    ],
)
def test_a_pod_that_the_node_keeps_failing_to_set_up_is_given_up(reason, second, cause):
    creating = {"metadata": {"creationTimestamp": "2030-01-01T00:00:00Z"}}
    event = {"reason": reason, "message": "m", "lastTimestamp": f"2030-01-01T00:00:{second:02}Z"}
    assert_names(set_up_problem(creating, [event]), cause)
