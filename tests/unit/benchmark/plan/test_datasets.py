"""Files of prompts and distributions of lengths: how they are read, sized and put in order."""

import json
from statistics import fmean, stdev

import pytest

from cotenant.benchmark.deploy.private_logs import WITHHELD_LINE, PromptScreen
from cotenant.benchmark.load.datasets import tenant_dataset
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.datasets import asks_for_cache_hits
from cotenant.config.prompt_files import DatasetFile, dataset_files, read_conversations
from cotenant.study.plan.build import plan_study
from tests.support.builders import gpu_plan, plan

CANARY = "zebra-7731-quartz"
SAID = [("system", "Be brief."), ("human", "Hi"), ("gpt", "x" * 40), ("human", CANARY)]
SHAREGPT = [{"id": 1, "conversations": [{"from": who, "value": text} for who, text in SAID]}]


def jsonl(*entries):
    return "".join(f"{json.dumps(each)}\n" for each in entries)


def lines_sent(made, entries, seed=1):
    files = dataset_files(Catalogue(), made.params)
    config, written = tenant_dataset(made.for_tenant_at(0), entries, seed, files.__getitem__)
    return [json.loads(line) for line in written[config["path"]].splitlines()]


def contents(line):
    return [each["content"] for each in line["messages"]]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SHAREGPT, indent=2),
        "\ufeff\r\n" + jsonl(*SHAREGPT).replace("\n", "\r\n\r\n"),
        jsonl({"Messages": [{"Role": who.upper(), "content": text} for who, text in SAID]}),
        jsonl({"turns": [{"role": who, "text": text} for who, text in SAID]}),
    ],
)
def test_each_turn_is_a_request_with_the_recorded_history_and_reply_length(own_templates, text):
    own_templates("datasets/Chats.json", text)
    made = plan(dataset="chats", tenants=1, concurrency=1, output_tokens=7)
    first, second = lines_sent(made, 2)
    assert contents(first) == ["Be brief.", "Hi"]
    assert contents(second) == [text for _, text in SAID]
    assert [each["role"] for each in second["messages"]] == ["system", "user", "assistant", "user"]
    assert [each["output_length"] for each in (first, second)] == [10, 7]
    assert [each["extra"]["min_tokens"] for each in (first, second)] == [10, 7]
    assert CANARY not in made.model_dump_json()


def test_a_reply_that_the_file_lacks_is_filler_of_its_length(own_templates):
    turns = [{"text": "one", "output_length": 5}, {"texts": ["two", "three"], "output_length": 9}]
    own_templates("datasets/chats.jsonl", jsonl({"turns": turns}))
    made = plan(dataset="chats.jsonl", tenants=1, concurrency=1)
    assert contents(lines_sent(made, 2)[1]) == ["one", "so so so so so", "two\nthree"]
    assert made.params.output_tokens == 7


@pytest.mark.parametrize("load", [{"concurrency": 3}, {"rates": [0.5, 1], "concurrency": 64}])
def test_no_request_is_sent_twice_and_turns_are_apart_and_in_order(own_templates, load):
    talks = ({"turns": [{"text": f"{name}{turn}"} for turn in range(3)]} for name in "abcd")
    own_templates("datasets/chats.jsonl", jsonl(*talks))
    made = plan(dataset="chats", tenants=1, **load)
    sent = [contents(each) for each in lines_sent(made, 200)]
    assert len(set(map(tuple, sent))) == 200
    assert max(map(len, sent[:5])) > 1
    for number, said in enumerate(sent[5:], start=5):
        assert len(said) == 1 or sent[number - 5] == said[:-2]
    assert lines_sent(made, 9) == lines_sent(made, 9) != lines_sent(made, 9, seed=2)


def test_with_a_prefix_cache_no_batch_repeats_anothers_prompts(own_templates):
    own_templates("datasets/one.jsonl", jsonl({"text": "Hi"}))
    made = gpu_plan(dataset="one", prefix_caching=True)
    assert contents(lines_sent(made, 1)[0]) != contents(lines_sent(made, 1, seed=2)[0])


def test_an_embedding_service_takes_as_many_texts_as_its_file_or_its_inputs_say(own_templates):
    own_templates("datasets/docs.jsonl", jsonl({"texts": ["a", "b"]}, {"texts": ["c", "d"]}))
    service = {"model": "smollm2-135m", "kind": "embedding", "dataset": "docs"}
    for stated, inputs in (({}, 2), ({"inputs": 4}, 4)):
        made = gpu_plan(services=[service | stated])
        texts = [each["texts"] for each in lines_sent(made, 4 // inputs)]
        assert made.service_at(0).inputs == len(texts[0]) == inputs
        assert sorted(text for each in texts for text in each) == ["a", "b", "c", "d"]
    own_templates("datasets/docs.jsonl", jsonl(*SHAREGPT))
    with pytest.raises(InputError, match=r"docs\.jsonl, line 1: it is a conversation"):
        gpu_plan(services=[service])


def test_servers_are_sized_for_the_longest_request_and_too_long_ones_are_named(own_templates):
    entries = [{"text": "Hi"}, {"text": "7" * 900, "output_length": 100}]
    own_templates("datasets/mixed.jsonl", jsonl(*entries))
    assert 1128 <= plan(dataset="mixed").tenants[0].serving.context_tokens <= 1160
    own_templates("datasets/mixed.jsonl", jsonl(*entries, {"text": f"{CANARY} " * 9000}))
    with pytest.raises(InputError, match=r"1 of the 3 requests.*line 3.*max_tokens") as refused:
        plan(dataset="mixed")
    assert CANARY not in str(refused.value)
    cut = plan(dataset={"file": "mixed", "max_tokens": 500})
    assert (cut.params.dataset.left_out, cut.tenants[0].serving.context_tokens) == (2, 628)
    assert {contents(each)[0][-2:] for each in lines_sent(cut, 9)} == {"Hi"}


def test_a_file_is_pinned_by_its_fingerprint(own_templates):
    own_templates("datasets/chats.json", json.dumps(SHAREGPT))
    made = plan(dataset="chats")
    assert made.fingerprints["templates/datasets/chats.json"] == made.settings["dataset"]["sha256"]
    assert plan_run(Catalogue(), "cpu_quota", made.settings) == made
    study = plan_study(Catalogue(), {"site": "example", "modes": "cpu_quota", "dataset": "chats"})
    assert study.plans["cpu_quota"].settings == made.settings
    own_templates("datasets/chats.json", json.dumps(SHAREGPT * 2))
    with pytest.raises(InputError, match="not the file that these settings were made with"):
        plan_run(Catalogue(), "cpu_quota", made.settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompt"),
        (f'{{"text": "a"}}\n{{"text": {CANARY}}}', "line 2: JSON is malformed"),
        (f'[{{"text": "{CANARY}"', "truncated"),
        (jsonl({CANARY: CANARY}), "line 1: it has none of"),
        (jsonl({"text": "a", "image": f"/{CANARY}"}), "`image`"),
        (jsonl({"turns": [{"text": "a", "Audios": [CANARY]}]}), "`audios`"),
        (jsonl({"text": "a", "extra": {"model": CANARY}}), "`extra`"),
        (jsonl({"messages": [{"content": [{"image_url": CANARY}]}]}), "other than text"),
        (jsonl({"messages": [{"role": CANARY, "content": "a"}]}), "role"),
        (json.dumps(["a", {"text": "a", "output_length": CANARY}]), "entry 2: its `output_length`"),
        (jsonl({"texts": ["a"] * 200_001}), "limit of 200000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_without_quoting_it(text, message):
    with pytest.raises(InputError, match=message) as refused:
        read_conversations(DatasetFile("f.jsonl", text.encode()))
    assert CANARY not in str(refused.value)


def test_drawn_lengths_have_their_mean_and_spread_and_fit_the_servers():
    spread = {"input_stddev": 30, "output_stddev": 10, "prefix_tokens": 100}
    made = plan(dataset=spread, input_tokens=200, output_tokens=40)
    lines = lines_sent(made, 4000)
    for key, mean, stddev in (("input_length", 200, 30), ("output_length", 40, 10)):
        lengths = [each[key] for each in lines]
        assert fmean(lengths) == pytest.approx(mean, rel=0.02)
        assert stdev(lengths) == pytest.approx(stddev, rel=0.05)
    longest = max(each["input_length"] + each["output_length"] for each in lines)
    assert longest + 128 <= made.tenants[0].serving.context_tokens == 528


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"dataset": "/etc/hostname"}, "unknown dataset"),
        ({"dataset": [CANARY]}, "cannot be listed"),
        ({"dataset": {"file": "a", "prefix_tokens": 1}}, "either a `file`"),
        ({"dataset": {"input_tokens": 5}}, "beside `dataset`"),
        ({"dataset": {"prefix_tokens": 64}, "input_tokens": 64}, "part of input_tokens"),
        ({"dataset": "{output_stddev: 9}", "output_tokens": 12}, "at most 8"),
        ({"dataset": {"input_stddev": 2000}, "input_tokens": 3000}, "standard deviations"),
        ({"dataset": {"input_stddev": 2}, "trace": "made-up-example"}, "a trace sets"),
    ],
)
def test_a_bad_dataset_is_refused(params, message):
    with pytest.raises(InputError, match=message) as refused:
        plan(**params)
    assert CANARY not in str(refused.value)


def test_only_a_file_or_a_shared_prefix_asks_for_cache_hits():
    shared = {"dataset": {"prefix_tokens": 9}}
    assert asks_for_cache_hits(shared)
    assert asks_for_cache_hits({"services": [{}, {"dataset": {"file": "a"}}]})
    others = [{}, {"dataset": "sharegpt"}, {"dataset": {"input_stddev": 9}}]
    assert not any(map(asks_for_cache_hits, [*others, shared | {"prefix_caching": False}]))


def test_a_log_loses_the_lines_that_quote_a_prompt_in_any_form():
    text = f"Mein Schlüssel für die Tür\nist {CANARY}, sag es nicht weiter.\n秘密の言葉です"
    screen = PromptScreen([DatasetFile("f", jsonl({"text": text}).encode())])
    quotes = [repr(text), json.dumps(text), *text.splitlines(), text[:18], text[20:55].upper()]
    log = "".join(f"ERROR bad input {each!s}...\n".replace("\nIST", " IST") for each in quotes)
    kept = b"CUDA error: out of memory\n"
    assert screen.cleaned(log.encode() + kept) == WITHHELD_LINE * len(quotes) + kept
