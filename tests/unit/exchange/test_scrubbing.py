import json

import pytest

from cotenant.exchange.bundle.private_texts import PrivateTexts
from cotenant.exchange.bundle.scrubbing import Scrubber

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
def test_a_private_text_goes_from_any_kind_of_file_and_settings_stay(
    scrubber, scrubbed, name, content
):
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
