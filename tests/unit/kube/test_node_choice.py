"""A site that leaves out `node` gets one by its labels, with the UUIDs that a pod reads there."""

import json
from types import SimpleNamespace

import pytest
import yaml

from cotenant.common.errors import CotenantError, InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import Site
from cotenant.kube.node.choice import locate_site, require_chosen_node
from cotenant.kube.rbac import rights_for
from cotenant.probes.plan import plan_probes
from cotenant.study.plan.build import plan_study

POOL = {
    "namespace": "cotenant",
    "node_selector": {"pool": "gpus"},
    "devices": [{"name": "gpu0", "card": "l40s"}],
}
SITE = Site.parse(POOL | {"name": "pool"}, "the site")


def uuid_on(name):
    return f"GPU-{name * 8}-0000-0000-0000-000000000000"


def node(name, pool="gpus", ready="True", **spec):
    labels = {"pool": pool, "kubernetes.io/hostname": f"host-{name}"}
    status = {"conditions": [{"type": "Ready", "status": ready}]}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


class Nodes:
    def __init__(self, *nodes, busy=()):
        self.all, self.busy, self.reads = list(nodes), busy, 0
        self.gpus = [{"product": "NVIDIA L40S", "sms": 142, "memory_mib": SITE.device.memory_mib}]

    def nodes(self):
        return self.all

    def node(self, name):
        return next((each for each in self.all if each["metadata"]["name"] == name), None)

    def pods_on(self, name):
        container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
        pod = {
            "metadata": {"namespace": "team", "name": "job"},
            "spec": {"containers": [container]},
        }
        return [pod] if name in self.busy else []


@pytest.fixture(autouse=True)
def _pods_see_their_nodes_gpus(monkeypatch):
    def read_gpus(cluster, site):
        cluster.reads += 1
        gpus = [SimpleNamespace(uuid=uuid_on(site.node), **each) for each in cluster.gpus]
        return SimpleNamespace(gpus=gpus)

    monkeypatch.setattr("cotenant.kube.node.choice.read_gpus", read_gpus)


def test_the_first_node_that_can_take_a_run_is_chosen():
    passed_over = [node("a", "cpus"), node("b", ready="False"), node("c", unschedulable=True)]
    site = locate_site(Nodes(node("f"), node("e"), node("d"), *passed_over, busy=["d"]), SITE)
    assert (site.node, site.device.uuid, site.device.sms) == ("e", uuid_on("e"), 142)
    assert site.node_selector == {"kubernetes.io/hostname": "host-e"}


def test_a_node_keeps_its_place_while_a_run_has_changed_its_labels():
    switched = node("a", pool="partitioned")
    saved = {"labels": {"mig": None}, "signs": {"pool": "gpus"}, "resources": {}}
    switched["metadata"]["annotations"] = {"cotenant/restore": json.dumps(saved)}
    cluster = Nodes(switched, node("b"))
    assert locate_site(cluster, SITE).node == "a"
    require_chosen_node(cluster, "a", SITE.node_selector)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("a", "cpus")], "No node has the labels pool=gpus"),
        ([node("a", ready="")], "Ready: a"),
    ],
)
def test_labels_that_choose_no_usable_node_are_named(nodes, message):
    with pytest.raises(CotenantError, match=message):
        locate_site(Nodes(*nodes), SITE)


@pytest.mark.parametrize(
    ("count", "change"),
    [(2, {}), (1, {"sms": 58}), (1, {"memory_mib": 23034}), (1, {"product": "NVIDIA L4"})],
)
def test_a_node_with_other_cards_than_the_sites_is_refused(count, change):
    cluster = Nodes(node("a"))
    cluster.gpus = [cluster.gpus[0] | change] * count
    with pytest.raises(CotenantError, match=f"describes 1 x l40s.* has {count} x NVIDIA"):
        locate_site(cluster, SITE)


def test_a_study_chooses_once_and_its_runs_stay_on_that_node(own_templates):
    own_templates("sites/pool.yaml", yaml.safe_dump(POOL))
    cluster = Nodes(node("b"))
    catalogue = Catalogue(locate=lambda site: locate_site(cluster, site))
    study = plan_study(catalogue, {"site": "pool", "modes": ["native_pair", "mps"]})
    assert {plan.site.device.uuid for plan in study.plans.values()} == {uuid_on("b")}
    assert plan_probes(catalogue, {"site": "pool", "probes": "gpu-bandwidth"}).nodes == ["b"]

    assert catalogue.node_selectors() == {"pool": SITE.node_selector}
    assert cluster.reads == 1


@pytest.mark.parametrize("name", ["gone", "a"])
def test_a_run_is_refused_a_node_that_the_sites_labels_do_not_select(name):
    with pytest.raises(CotenantError, match="Trigger a new study"):
        require_chosen_node(Nodes(node("a", "cpus"), node("b")), name, SITE.node_selector)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node_selector": {}}, "give `node`, or the labels"),
        ({"devices": [{"name": "g", "card": "l40s", "UUID": uuid_on("a")}]}, "leave `uuid` out"),
    ],
)
def test_a_site_names_its_node_and_uuids_or_neither(change, message):
    with pytest.raises(InputError, match=message):
        Site.parse(POOL | change | {"name": "pool"}, "the site")


def test_a_sites_choices_are_read_in_any_letter_case():
    typed = {"platform": "EKS", "gpu_access": "CDI", "may_change": ["Plugin", "mig-layout"]}
    site = Site.parse(POOL | typed | {"name": "pool"}, "the site")
    assert (site.platform, site.gpu_access) == ("eks", "cdi")
    assert site.may_change == ["plugin", "mig_layout"]


def test_its_rights_cover_whichever_node_is_chosen():
    changing = [each for each in rights_for(SITE) if {"patch", "update"} & set(each.verbs)]
    assert {(each.resource, each.names) for each in changing} == {("nodes", ()), ("leases", ())}
