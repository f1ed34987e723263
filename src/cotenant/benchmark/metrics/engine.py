"""Reads the KV cache's size and the prefix cache's counters from an engine's own page.

Reads what an engine prints: its version, and the errors in its log.
"""

import json
import math
import re
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from cotenant.config.templates import EngineMetrics

# Past it, a page's numbers are no longer whole.
_MOST_TOKENS = 2**53


class CacheCounters(NamedTuple):
    """In prompt tokens."""

    prefix_cache_hit_tokens: int | None = None
    prefix_cache_query_tokens: int | None = None

    def since(self, earlier: "CacheCounters | None") -> "CacheCounters":
        """Unknown without an earlier page. On one, a counter that is absent had not moved yet."""
        if earlier is None:
            return CacheCounters()
        steps = (
            None if now is None else now - (then or 0)
            for now, then in zip(self, earlier, strict=True)
        )
        return CacheCounters(*(None if step is None or step < 0 else step for step in steps))


def cache_counters(page: str, metrics: EngineMetrics) -> CacheCounters:
    terms = (metrics.cache_hit_tokens, metrics.cache_query_tokens)
    return CacheCounters(*(_read(page, term) if term else None for term in terms))


def kv_cache_tokens(page: str, metrics: EngineMetrics) -> int | None:
    for product in metrics.kv_cache_tokens:
        factors = [_read(page, term.strip()) for term in product.split("*")]
        if all(factors):
            return _if_sound(math.prod(filter(None, factors)))
    return None


def _if_sound(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= _MOST_TOKENS else None


def _read(page: str, term: str) -> int | None:
    return _if_sound(_stated(page, term))


def _stated(page: str, term: str) -> int | None:
    try:
        if page.lstrip().startswith("{"):
            return int(reduce(getitem, term.split("."), json.loads(page)))
        name, _, label = term.rstrip("}").partition("{")
        # Only these lines, so that an oddity elsewhere on the page costs nothing.
        lines = "\n".join(line for line in page.splitlines() if line.startswith(name))
        families = text_string_to_metric_families(lines)
        samples = [each for family in families for each in family.samples if each.name == name]
        if not samples:
            return None
        return (
            int(samples[0].labels[label]) if label else round(sum(each.value for each in samples))
        )
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


UNKNOWN_VERSION = "unknown"

# For an engine without a `version_pattern`: a line such as "version: 9222 (3c585b3)" or
# "sglang version 0.5.21", or else one that is nothing but a version, as in "Python 3.12.1".
_VERSION_LINES = (r"(?i)^([\w.-]+ )?version( is)?:? v?\d.*$", r"^([\w.-]+ )?v?\d+\.\d+\S*$")
# Runs under HAMi used to store its library's last log line as their engine's version.
_HAMI_LOG_LINE = "[HAMI-core"

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A Python exception, the "error: ..." of an argument parser, of CUDA or of llama.cpp, or the line
# in which llama.cpp says why it has found no GPU.
_ERROR = re.compile(
    r"\b([\w.]*(Error|Exception)|(CUDA )?error( [\w ]{1,40})?|failed to initialize CUDA): \S.*"
)
_LESSER_LEVEL = re.compile(r"\b(DEBUG|INFO|WARN|WARNING)\b")
_LAST_LINES = 10
_FIRST_ERRORS = 3
_LONGEST_LINE = 1000


def stated_version(text: str, pattern: str | None) -> str | None:
    """Return the version from the first line that matches, or None if no line does.

    Other lines are never taken, since a preloaded library may print its own around the engine's.
    """
    lines = [line.strip() for line in _COLOUR.sub("", text).replace("\0", "").splitlines()]
    for each in [pattern] if pattern else _VERSION_LINES:
        for line in lines:
            if found := re.search(each, line):
                return (found[1] if pattern and found.re.groups else found[0]) or None
    return None


def known_versions(versions: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored versions without an engine version that could not be read."""
    engine = str(versions.get("engine") or UNKNOWN_VERSION)
    is_known = engine != UNKNOWN_VERSION and _HAMI_LOG_LINE not in engine
    return {name: value for name, value in versions.items() if name != "engine" or is_known}


def log_excerpt(log: str) -> str:
    """Return the first errors in a log and its last lines, each under a heading.

    The end alone is not enough: vLLM's engine core dies first, and its API server then prints a
    long traceback that only says "See root cause above".
    """
    lines = [line[:_LONGEST_LINE] for line in _COLOUR.sub("", log).splitlines()]
    end = "\n".join(lines[-_LAST_LINES:])
    errors = dict.fromkeys(
        found[0]
        for line in lines[:-_LAST_LINES]
        if (found := _ERROR.search(line)) and not _LESSER_LEVEL.search(line, 0, found.start())
    )
    first = "\n".join([error for error in errors if error not in end][:_FIRST_ERRORS])
    sections = {"The first errors in its log": first, "The end of its log": end}
    return "\n".join(f"{heading}:\n{text}" for heading, text in sections.items() if text)
