"""The load pod leaves the GPUs' node only for a node that the scheduler could put it on."""

import re
from types import SimpleNamespace

import pytest

from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.benchmark.deploy.scheduling import why_load_stays
from cotenant.common.errors import InputError
from tests.support.builders import ATTEMPT, gpu_plan
from tests.support.kube_objects import node, pod

PLAN = gpu_plan("hami")


def why_it_stays(other, *pods, plan=PLAN):
    cluster = SimpleNamespace(nodes=lambda: [node(PLAN.site.node), other], pods_on=lambda _: pods)
    return why_load_stays(cluster, plan)


def plain_node(**more):
    return node("other", gpus=0, offers={}, **more)


def test_a_node_with_room_takes_it():
    assert why_it_stays(plain_node(cpu=4), pod("p", limits={}, cpu=2)) is None


@pytest.mark.parametrize(
    ("cpu", "pods"),
    [("1930m", []), (4, [pod("p", limits={}, cpu="2001m")])],
    ids=["a cloud's node of two cores", "a full node"],
)
def test_it_stays_when_no_other_node_has_room_and_the_reason_names_its_request(cpu, pods):
    assert re.search(r"room.*cpu: 2\b", why_it_stays(plain_node(cpu=cpu), *pods))


def test_finished_pods_and_the_runs_own_load_pod_take_no_room():
    own = load_pod(PLAN, ATTEMPT, elsewhere=True) | {"status": {"phase": "Running"}}
    finished = pod("p", limits={}, cpu=2, status={"phase": "Succeeded"})
    assert why_it_stays(plain_node(cpu=2), own, finished) is None


def test_a_request_that_is_no_quantity_is_named():
    site = PLAN.site.model_copy(update={"resources": {"load": {"requests": {"cpu": "two"}}}})
    with pytest.raises(InputError, match=r"resources\.load: cpu: 'two' is no quantity"):
        why_it_stays(plain_node(), plan=PLAN.model_copy(update={"site": site}))


def test_a_windows_node_cannot_take_it():
    windows = plain_node(labels={"kubernetes.io/os": "windows"})
    assert "no other node can" in why_it_stays(windows)
