"""A run gets another attempt only if its pods were ended from outside."""

from uuid import uuid4

import pytest

from cotenant.common.errors import CotenantError, CutOffError
from cotenant.kube.pod_status import detecting_lost_pods, was_lost
from cotenant.kube.pods import AttemptId
from tests.support.fake_cluster import FakeCluster


def pod(status=None, **metadata):
    return {"metadata": metadata, "status": status or {}}


def ended(code, reason="Error"):
    state = {"terminated": {"exitCode": code, "reason": reason}}
    return pod({"phase": "Failed", "containerStatuses": [{"state": state}]})


@pytest.mark.parametrize(
    ("found", "as_our_program", "as_a_server"),
    [
        (None, True, True),
        (pod(deletionTimestamp="2026-01-01T00:00:00Z"), True, True),
        (pod({"phase": "Failed", "reason": "Evicted"}), True, True),
        (ended(255, "Unknown"), True, True),
        (ended(137), True, False),
        (ended(137, "OOMKilled"), False, False),
        (ended(1), False, False),
        (pod({"phase": "Failed", "reason": "DeadlineExceeded"}), False, False),
        (pod({"phase": "Failed", "reason": "OutOfcpu"}), False, False),
        (pod({"phase": "Pending"}), False, False),
    ],
)
def test_a_pod_is_lost_only_if_it_was_ended_from_outside(found, as_our_program, as_a_server):
    assert (was_lost(found), was_lost(found, is_ours=False)) == (as_our_program, as_a_server)


@pytest.mark.parametrize(
    ("before", "after", "raised"),
    [(2, 0, CutOffError), (2, 1, CotenantError), (0, 0, CotenantError)],
)
def test_any_error_is_blamed_on_the_node_once_all_pods_have_gone(before, after, raised):
    cluster, attempt = FakeCluster(), AttemptId(uuid4(), 1)
    cluster.pod_objects = [pod(labels=attempt.labels)] * before

    def step():
        with detecting_lost_pods(cluster, attempt):
            del cluster.pod_objects[after:]
            raise CotenantError("The stress ended early")

    with pytest.raises(CotenantError) as error:
        step()
    assert error.type is raised
