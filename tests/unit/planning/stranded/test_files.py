"""Reading kubectl's output as people save it, and reducing it to what may be stored."""

import json

import pytest
import yaml

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.stranded import files
from cotenant.planning.stranded.analysis import stranded
from cotenant.planning.stranded.files import is_snapshot, reduce_snapshot
from tests.support import kube_objects as k
from tests.support.kube_objects import listing, node, pod

NODES = [k.hami_node(), node("b", unschedulable=True)]
PODS = [k.hami_pod("p", mib=30000, gpu=0), k.daemon("proxy"), pod("q", None, cpu=100)]
CLEAN = listing(*NODES, *PODS)
WARNING = "Warning: v1 ComponentStatus is deprecated in v1.19+\n"


def as_the_api_lists(kind, objects):
    items = [{key: value for key, value in item.items() if key != "kind"} for item in objects]
    return json.dumps({"kind": f"{kind}List", "metadata": {"resourceVersion": "7"}, "items": items})


def as_yaml(text):
    return yaml.safe_dump(json.loads(text))


def read(*contents):
    encoded = (content.encode() if isinstance(content, str) else content for content in contents)
    return stranded([InputFile("cluster.json", each) for each in encoded])


SAVED = {
    "two files": [listing(*PODS), listing(*NODES)],
    "one file twice": [CLEAN, CLEAN + "\n"],
    "the API's lists": [as_the_api_lists("Node", NODES), as_the_api_lists("Pod", PODS)],
    "appended": [f"{listing(*NODES)}\n{WARNING}{listing(*PODS)}"],
    "jq's items": ["\n".join(map(json.dumps, NODES + PODS))],
    "an array": [json.dumps(NODES + PODS)],
    "other kinds too": [listing({"kind": "Service", "metadata": {"name": "s"}}, *NODES, *PODS)],
    "BOM": [CLEAN.encode("utf-8-sig")],
    "PowerShell": [CLEAN.replace("\n", "\r\n").encode("utf-16")],
    "a prompt and a warning": [
        f"[me@host ~]$ kubectl get nodes,pods\n{WARNING}{CLEAN}\n[me@host ~]$"
    ],
    "YAML": [WARNING + as_yaml(CLEAN)],
    "YAML appended": [as_yaml(listing(*NODES)) + as_yaml(listing(*PODS))],
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_a_cluster_gives_the_same_result(name):
    assert read(*SAVED[name]) == read(CLEAN)
    first = SAVED[name][0]
    assert is_snapshot(InputFile("", first.encode() if isinstance(first, str) else first))


REFUSED = {
    "is empty": "\n",
    "neither JSON nor YAML": "NAME STATUS\na Ready\n",
    r"line \d+, column \d+: not JSON.*cut short": CLEAN[: CLEAN.rindex("]")],
    r"line \d+: JSON outside any list": CLEAN[CLEAN.index('"status"') :],
    "seems cut short": as_yaml(CLEAN).removesuffix("kind: List\n"),
    "has no pods": listing(*NODES),
    "has no nodes": listing(*PODS),
    "no node has GPUs.*amd.com/gpu": listing(node(gpus=0, offers={"amd.com/gpu": 1}), PODS[1]),
    "kubectl failed.*Forbidden": f"{CLEAN}\nError from server (Forbidden): pods is forbidden",
    "one page": json.dumps({"items": NODES + PODS, "metadata": {"continue": "abc"}}),
    "an error of the API: Unauthorized": '{"kind": "Status", "message": "Unauthorized"}',
    "item 1: it has no `kind`": '{"nodes": []}',
    "Node a is given twice": listing(node(), node(gpus=4), *PODS),
    r"item 2 \(Pod p\).*containers": listing(node(), pod("p", containers=7)),
    "Pod work/p: cpu: '1,5' is no quantity": listing(node(), pod("p", cpu="1,5")),
    "Node a: memory: '-1Gi'": listing(node(memory="-1Gi"), *PODS),
    "nested too deeply": '{"items": ' + "[" * 200_000,
    "aliases": "items: &a [*a]",
    "40 levels": "items: " + "[" * 50 + "]" * 50,
    "line 2: not YAML": "kind: List\nitems: ]",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(message):
    with pytest.raises(InputError, match=f"^cluster.json.*{message}"):
        read(REFUSED[message])


def test_yaml_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(files, "MAX_YAML_BYTES", 100)
    with pytest.raises(InputError, match=r"limit.*-o json"):
        read(as_yaml(CLEAN))


def test_pods_of_one_namespace_suggest_that_others_are_missing():
    assert k.noted(read(listing(*NODES, PODS[0])), "without -A", "warning") == ["work"]
    assert read(CLEAN).notes == []


def test_a_reduced_file_gives_the_same_result_and_holds_no_secret():
    secret = "hunter2"
    env = [{"name": name, "value": secret} for name in ("TOKEN", "NVIDIA_VISIBLE_DEVICES")]
    notes = {"kubectl.kubernetes.io/last-applied-configuration": secret}
    metadata = {"annotations": notes, "labels": {"owner": secret}}
    leaky = pod("t", "b", {}, env=env, metadata=metadata, status={"message": secret})
    leaky["spec"]["containers"][0] |= {"args": [secret], "image": secret}
    other = {"kind": "Secret", "metadata": {"name": "s"}, "data": {"key": secret}}
    file = k.saved(*NODES, node("c", annotations=notes), *PODS, leaky, other)
    kept = reduce_snapshot(file)
    assert secret.encode() not in kept.content
    assert stranded([kept]) == stranded([file])
    assert stranded([kept]).summary["unknown_gpus"] == 2
    assert reduce_snapshot(kept) == kept


def test_text_that_cannot_be_stored_is_refused():
    with pytest.raises(InputError, match="not valid Unicode"):
        reduce_snapshot(k.saved(node(product="\ud800"), *PODS))


def test_a_table_is_left_as_it_is():
    table = InputFile("nodes.csv", b"[draft] {lab}\nsn,cpu_milli,memory_mib,gpu\na,1,1,1\n")
    assert reduce_snapshot(table) is table
