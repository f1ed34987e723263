"""Lists of services in YAML, JSON and CSV, for a run and for sizing."""

import json

import pytest

from cotenant.common.errors import InputError
from cotenant.common.paths import bundled_dir
from cotenant.common.tables.table import InputFile
from cotenant.config.catalogue import Catalogue
from cotenant.config.service_files import given_services, read_services
from cotenant.planning.sizing.demand import read_demands

CHAT = {"model": "org/chat", "rate": 2, "slo_ttft_ms": 1500}
SEARCH = {"model": "org/embed", "kind": "embedding", "concurrency": 3, "slo_latency_ms": 200}
WANTED = [{"name": "chat", "count": 1, **CHAT}, {"name": "search", "count": 1, **SEARCH}]
BY_NAME = """
chat: {Model: org/chat, RPS: 120/min, ttft_s: 1.5}
search: {workload: org/embed, kind: Embedding, concurrency: 3, slo-latency-ms: 0.2 s, rate: null}
"""
TABLE = """Our services

Service;Model;Kind;QPS;Concurrency;TTFT (s);slo_latency_s;Owner
chat;org/chat;;2;;1,5;;a
search;org/embed;embedding;;3;;0,2;b
"""


def stated(name, text):
    return [each.stated for each in read_services(name, text.encode())[0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.json", json.dumps(WANTED, indent="\t")),
        ("s.JSON", json.dumps({"services": WANTED})),
        ("s.yml", BY_NAME),
        ("s.yaml", "\ufeffServices:" + BY_NAME.replace("\n", "\r\n  ")),
        ("/dev/fd/63", f"# A pipe.\n{json.dumps(WANTED)}"),
        ("s.csv", TABLE),
        ("s.txt", TABLE),
    ],
)
def test_every_form_gives_the_same_services(name, text):
    assert stated(name, text) == WANTED


def test_a_model_or_one_service_may_stand_alone():
    one = [{"model": "org/chat", "count": 1}]
    assert stated("s.yaml", "- org/chat") == stated("s.yaml", "model: org/chat") == one
    assert stated("s.yaml", "a: org/chat") == [one[0] | {"name": "a"}]


def test_a_tables_cell_may_hold_a_dataset_and_a_switch():
    rows = stated("s.csv", "model,dataset,prefix_caching\na,{prefix_tokens: 9},TRUE\nb,c.jsonl,no")
    assert [(each["dataset"], each["prefix_caching"]) for each in rows] == [
        ({"prefix_tokens": 9}, True),
        ({"file": "c.jsonl"}, False),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.yaml", "", "s.yaml: it lists no service"),
        ("s.yaml", "- a\n- {name: x, model: b, rat: 1}", r"service 2 \(x\): .*nearest is 'rate'"),
        ("s.yaml", "- {model: a, rate: 1, qps: 2}", "service 1: rate is given twice"),
        ("s.yaml", "- {model: a, ttft_s: 1, ttft_ms: 2}", "both in s and in ms"),
        ("s.yaml", "- {model: a, ttft_s: soon}", "slo_ttft_s: 'soon'"),
        ("s.yaml", "- {model: a, slo_ttft_ms: 2 GiB}", "GiB measures memory"),
        ("s.yaml", "- {model: a, rate: 1, concurrency: 1}", "either a rate"),
        ("s.yaml", "- {model: a, burstiness: 0.5}", "burstiness needs a rate"),
        ("s.yaml", "- {rate: 1}", "service 1: model: Field required"),
        ("s.yaml", "- [a]", "service 1: expected a model"),
        ("s.yaml", "services: [a]\nrounds: 3", "rounds beside `services`.*--conf"),
        ("s.yaml", "- a\n- {b", "s.yaml, line 2: not YAML"),
        ("s.yaml", "- a\n" * 33, "limit of 32"),
        ("s.csv", "model,kind\na,chat\nb,vision", "s.csv, line 3: kind"),
        ("s.csv", "model,p99 latency\na,100", "'p99 latency' may bear"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, text, message):
    with pytest.raises(InputError, match=message):
        stated(name, text)


def test_a_trigger_names_a_file_or_types_a_list_but_gives_no_path(own_templates):
    path = own_templates("services/Mix.csv", TABLE)
    for value in ("mix", "Mix.CSV", BY_NAME, json.dumps(WANTED), WANTED):
        assert [each.stated for each in given_services(Catalogue(), value)] == WANTED
    for value in (str(path), "../services/mix.csv"):
        with pytest.raises(InputError, match="unknown file of services"):
            given_services(Catalogue(), value)


def test_the_example_is_short_and_has_three_services_with_slos():
    content = (bundled_dir() / "include/examples/services.yaml").read_bytes()
    assert len(content.splitlines()) <= 15
    assert [each.slo.has_slo for each in read_services("s.yaml", content)[0]] == [True] * 3


def test_sizing_reads_yaml_as_it_reads_a_table():
    rows = b"name,model,kind,count,rate,ttft_ms,engine,Isolation\na,m,Chat,4,0.1,900,vllm,yes\n"
    text = b"a: {model: m, kind: chat, copies: 4, rate: 0.1, ttft_s: 0.9, engine: vllm, "
    [demand], ignored = read_demands(InputFile("d.csv", rows), {})
    assert read_demands(InputFile("d.yaml", text + b"isolation: crashes}"), {}) == ([demand], [])
    assert (demand.count, demand.slo_ttft_ms, demand.engine, ignored) == (4, 900, "vllm", [])


def test_a_run_refuses_a_need_for_isolation_that_it_would_not_judge():
    with pytest.raises(InputError, match=r"service 1 \(a\): isolation: "):
        read_services("s.yaml", b"a: {model: m, isolation: crashes}")
