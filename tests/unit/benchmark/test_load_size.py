"""The load generator grows with the load, and a node that cannot hold it says so."""

from types import SimpleNamespace

import pytest

from cotenant.benchmark.deploy.agent_pods import load_pod
from cotenant.benchmark.deploy.aiperf_config import aiperf_config, worker_count
from cotenant.benchmark.deploy.preflight import plan_gaps
from tests.support.builders import ATTEMPT, gpu_plan, plan
from tests.support.kube_objects import node


def with_site(made, **changes):
    return made.model_copy(update={"site": made.site.model_copy(update=changes)})


def resources(made):
    return load_pod(made, ATTEMPT)["spec"]["containers"][0]["resources"]


def heavy(**params):
    settings = {"rates": [900], "duration_s": 10, "input_tokens": 16, "output_tokens": 16}
    return gpu_plan("hami", **settings | params)


def test_a_usual_load_needs_one_worker_and_the_usual_cpus():
    made = gpu_plan("hami")
    assert (worker_count(made, 0), resources(made)) == (1, {"requests": {"cpu": "2"}})


def test_a_high_rate_gets_workers_and_cpus():
    assert worker_count(heavy(), 0) == 3
    assert 5 < float(resources(heavy())["requests"]["cpu"].removesuffix("m")) / 1000 < 8


def test_each_tenant_gets_workers_for_its_own_part():
    made = heavy(load_split=[19, 1])
    assert (worker_count(made, 0) > 4, worker_count(made, 1)) == (True, 1)


def test_many_short_requests_in_flight_reach_aiperfs_configuration():
    made = gpu_plan("hami", concurrency=[64], input_tokens=16, output_tokens=16)
    runtime = aiperf_config(made, 0, "http://tenant", made.levels, 0)["benchmark"]["runtime"]
    assert runtime["workers"] == runtime["record_processors"] == 3


def test_more_gpus_ask_for_more_cpus():
    one, two = (resources(heavy(gpus=gpus))["requests"]["cpu"] for gpus in (1, 2))
    assert int(two.removesuffix("m")) > 1.9 * int(one.removesuffix("m"))


def test_a_sites_request_stands_and_a_larger_one_adds_workers():
    made = with_site(gpu_plan("hami"), resources={"load": {"requests": {"cpu": "8"}}})
    assert (worker_count(made, 0), resources(made)) == (4, {"requests": {"cpu": "8"}})


def test_the_request_never_exceeds_the_sites_limit():
    made = with_site(heavy(), resources={"load": {"limits": {"cpu": "2500m"}}})
    assert resources(made) == {"requests": {"cpu": "2500m"}, "limits": {"cpu": "2500m"}}


def gaps_on(cpu, made):
    own = node(made.site.node, gpus=0, offers={}, cpu=cpu)
    return plan_gaps(SimpleNamespace(node=lambda _: own, nodes=lambda: [own]), made)


@pytest.mark.parametrize("load", [{}, {"tenants": 8, "concurrency": [256]}, {"rates": [1000]}])
def test_any_load_on_a_cpu_fits_a_node_of_two_cores(load):
    made = plan("cpu_shared", input_tokens=8, output_tokens=4, duration_s=5, **load)
    assert gaps_on(2, with_site(made, load_cores=[])) == []


def test_a_node_that_cannot_hold_it_is_named_with_the_remedy():
    [gap] = gaps_on("600m", with_site(plan("cpu_shared"), load_cores=[]))
    assert "asks for 0.5 CPUs for this load, but the run's other pods leave 0.45 of the 0.6" in gap
    assert "`resources` in the site" in gap
