"""Tells by its first bytes which load tool wrote a file, so that a cut file is still known."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from cotenant.errors import InputError
from cotenant.spec.yaml_input import decode_text, read_limited

MAX_RESULT_BYTES = 2**30
READABLE = (
    "cotenant imports CSV tables, AIPerf's export folders, the JSON files of vllm bench serve "
    "and GuideLLM, and its own bundles"
)

FileKind = Literal["aiperf_records", "aiperf_summary", "vllm_bench", "guidellm"]
_HEAD_BYTES = 2**16
_JSON = r'\A\s*(?:\[\s*)?\{\s*["}]'
# What cannot be read, by its name or its first bytes. Some would pass for what can.
_UNREADABLE = {
    r'_genai_perf\.(json|csv)\n|"perf_analyzer"\s*:|\n\{\s*"experiments"\s*:': (
        "an export of GenAI-Perf, which cotenant does not read. Measure with its successor, "
        "AIPerf, or put the figures into a CSV table"
    ),
    r"\A.*\n\"?Metric\"?[,;\t]\"?(avg|Value)\b": (
        "the CSV summary of AIPerf or GenAI-Perf, which does not tell the load. Give AIPerf's "
        "export folder, with profile_export_aiperf.json"
    ),
    r'\A.*_(timeslices\.json|raw\.jsonl)\n(?![\s\S]*"model_id")'
    r'|"(timeslices|aggregation_type)"\s*:': (
        "one of AIPerf's additional exports. Give its export folder"
    ),
    r"\A.*\.pytorch\.json\n": "a copy of a result for PyTorch's dashboard. Give the result itself",
    r"\A.*\n(args:\s+\w|benchmarks:\s+-|Run Info,|Type,Run Id,Id,Name)": (
        "a GuideLLM report as YAML or CSV. Give the JSON report"
    ),
}
_SIGNS: dict[FileKind, tuple[str, ...]] = {
    "guidellm": (r'"guidellm_version"\s*:|"generative_benchmark"',),
    "aiperf_records": (r'"request_start_ns"\s*:', r'"metrics"\s*:'),
    "aiperf_summary": (r'"(error_)?request_(count|latency|throughput)"\s*:\s*\{\s*"(unit|avg)"',),
    "vllm_bench": (
        r'"(model_id|num_prompts)"\s*:|"date"\s*:\s*"\d{8}-',
        r'"(completed|tokenizer_id)"\s*:|"date"\s*:\s*"\d{8}-',
    ),
}


def file_kind(path: Path) -> FileKind | None:
    """Return which kind of readable result a file is, if any."""
    head = _head(path)
    if not re.match(_JSON, head) or _known_as(path, head):
        return None
    found = (kind for kind, signs in _SIGNS.items() if all(re.search(s, head) for s in signs))
    return next(found, None)


def why_unreadable(path: Path) -> str | None:
    """Say what a file is, if it is neither a readable result nor possibly a table."""
    head = _head(path)
    if what := _known_as(path, head):
        return f"{path} is {what}"
    if re.match(_JSON, head) and not file_kind(path):
        keys = ", ".join(list(dict.fromkeys(re.findall(r'"(\w{1,40})"\s*:', head)))[:5])
        return (
            f"{path} is JSON, but not the result of a tool that cotenant knows "
            f"(its first keys are {keys or 'none'}). {READABLE}"
        )
    return None


def why_nothing_in(folder: Path) -> str | None:
    """Say what a folder holds in place of readable results, if any of its files is known."""
    paths = [*sorted(folder.glob("*.json")), *sorted(folder.glob("*.[cy]*"))]
    known = [path for path in paths if _known_as(path, _head(path))]
    return next(filter(None, map(why_unreadable, known or paths)), None)


def json_documents(path: Path) -> Iterator[Any]:
    """Yield each of the JSON documents that follow one another in a file."""
    text = decode_text(read_limited(path, MAX_RESULT_BYTES))
    # Prompts, replies and each request's details make up most of a large report.
    decoder, place = json.JSONDecoder(object_hook=_without_texts), 0
    while found := re.compile(r"\S").search(text, place):
        try:
            document, place = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: not whole JSON, so it was cut or edited: {error.msg}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: its JSON cannot be read: {error}") from None
        yield document


def _without_texts(value: dict[str, Any]) -> dict[str, Any]:
    if "request_id" in value:
        return {"request_type": value.get("request_type")}
    value.pop("generated_texts", None)
    return value


def _known_as(path: Path, head: str) -> str | None:
    named = f"{path.name}\n{head}"
    return next((what for sign, what in _UNREADABLE.items() if re.search(sign, named)), None)


def _head(path: Path) -> str:
    # A pipe can be read only once, and is left to the reader of tables.
    if not os.path.isfile(path):  # noqa: PTH113 - unlike pathlib, it never raises.
        return ""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return decode_text(head.removeprefix(b"\xef\xbb\xbf"))
