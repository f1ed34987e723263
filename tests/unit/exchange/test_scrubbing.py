"""Secrets and host names are removed from a bundle's files, and nothing else changes."""

import json

import pytest

from cotenant.exchange.bundle import scrubbing
from cotenant.exchange.bundle.scrubbing import PrivateTexts, Scrubber

SECRET = 'pa"ss/word'
POD = {
    "nodeName": "gpu7.lab.example",
    "env": [{"name": "HF_TOKEN", "value": SECRET}, {"name": "MAX_TOKENS", "value": "123456"}],
    "cli_command": "aiperf profile --api-key 'from the flag' --tokenizer qwen-tokens",
    "urls": ["http://10.1.2.3:8000", "http://127.0.0.1:1"],
}


@pytest.fixture
def scrubber():
    found = PrivateTexts()
    found.search(POD)
    return Scrubber(found, anonymise=True)


@pytest.fixture
def scrubbed(tmp_path):
    def scrub(scrubber, name, content):
        (tmp_path / name).write_bytes(content)
        return b"".join(scrubber.file(name, tmp_path / name))

    return scrub


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("whole.json", json.dumps(POD).encode()),
        ("cut.json", json.dumps(POD | {"z": SECRET}).encode()[:-2]),
        ("saved.json", json.dumps(POD).encode("utf-16")),
        ("lines.jsonl", b'{"cut": "short\n' + json.dumps(POD).encode()),
        ("nested.json", json.dumps({"raw": json.dumps(POD)}).encode()),
        ("a.log", b"\xff \x1b[32mGPU7 " + json.dumps(POD).encode()),
    ],
)
def test_private_text_is_removed_from_any_file_and_settings_stay(scrubber, scrubbed, name, content):
    text = scrubbed(scrubber, name, content).decode(errors="replace").lower()
    assert [each for each in ("ss/word", "from the flag", "gpu7", "10.1.2.3") if each in text] == []
    assert all(each in text for each in ("123456", "qwen-tokens", "127.0.0.1", "host-2"))


def test_a_host_or_a_secret_that_looks_like_a_key_or_a_figure_changes_neither(scrubbed):
    scrubber = Scrubber(PrivateTexts(secrets={"123456"}, hosts={"node"}), anonymise=True)
    content = b'{"node": "node", "ms": 0.123456, "pin": "123456", "other": "nodes"}'
    expected = b'{"node": "host-1", "ms": 0.123456, "pin": "REMOVED", "other": "nodes"}'
    assert scrubbed(scrubber, "a.json", content) == expected
    assert scrubbed(scrubber, "a.jsonl", content) == expected


@pytest.mark.parametrize(
    "data",
    [
        {"headers": {"X-Auth-Token": "open-sesame"}},
        {"headers": [["Cookie", "open-sesame"]]},
        {"cli_command": "aiperf profile --header 'X-Auth-Token: open-sesame'"},
        {"cells": {"API token": "open-sesame", "joules_per_token": "0.123456789"}},
        {"cells": {"Host": "open-sesame"}},
        {"cells": {"node_name": "open-sesame"}},
    ],
)
def test_headers_and_a_tables_own_columns_are_searched_too(data):
    found = PrivateTexts()
    found.search(data)
    assert found.secrets | found.hosts == {"open-sesame"}


def test_a_host_that_is_named_after_what_it_serves_changes_no_label():
    found = PrivateTexts(hosts={"gpu.lab.example", "a100"}, labels={"gpu", "NVIDIA A100-SXM4"})
    row = {"device_kind": "gpu", "product": "NVIDIA A100-SXM4", "url": "gpu.lab.example:80"}
    assert Scrubber(found, anonymise=True).value(row) == row | {"url": "host-2:80"}


KEY = "-----BEGIN PRIVATE KEY-----\n" + "c2VjcmV0\n" * 9 + "-----END PRIVATE KEY-----\n"
RECORD = {"host": "gpu7", "error": "PIN_KEY=4711, ok", "ms": [0.5, 1e-09], "text": 'a ",\n b'}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.log", f"GPU7 said {SECRET}\r\n{KEY}plain é\n".encode() * 9),
        ("utf16.log", f"{KEY}gpu7\n".encode("utf-16")),
        ("a.jsonl", f"{json.dumps(RECORD)}\n{json.dumps(POD)}\n".encode() * 9),
        ("line.json", json.dumps([RECORD, POD] * 9).encode()),
        ("indented.json", json.dumps([RECORD, POD] * 9, indent=2).encode()),
        ("cut.json", json.dumps([POD] * 9).encode()[:-1] + b', "on gpu7'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_in_pieces_is_scrubbed_as_the_whole_is(
    scrubber, scrubbed, monkeypatch, name, content
):
    whole = scrubbed(scrubber, name, content)
    assert [
        each
        for each in (b"gpu7", b"c2Vj", b"ss/word", b"4711")
        if each in whole.lower() or each in whole
    ] == []
    monkeypatch.setattr(scrubbing, "WHOLE_JSON_BYTES", 0)
    monkeypatch.setattr(scrubbing, "_LONGEST_SECRET", len(KEY))
    for size in range(1, 200, 7):
        monkeypatch.setattr(scrubbing, "PIECE_CHARS", size)
        assert scrubbed(scrubber, name, content) == whole, size


def test_a_json_file_too_large_to_parse_is_searched_too(tmp_path, monkeypatch):
    monkeypatch.setattr(scrubbing, "WHOLE_JSON_BYTES", 0)
    monkeypatch.setattr(scrubbing, "PIECE_CHARS", 20)
    (tmp_path / "inputs.json").write_text(json.dumps(POD | {"api_key": "open-sesame"}))
    (found := PrivateTexts()).search_json_file(tmp_path / "inputs.json")
    assert found.secrets == {"open-sesame", "from the flag"}
    assert found.hosts == {"gpu7.lab.example", "10.1.2.3"}
