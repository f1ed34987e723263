"""Parses what an engine reports: the cache sizes on its metrics page, its version and its log."""

import json
import math
import re
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from cotenant.config.templates import EngineMetrics

# Metrics pages hold floats, which represent integers exactly only up to this.
_MAX_TOKENS = 2**53

UNKNOWN_VERSION = "unknown"
# For an engine without a `version_pattern`: a line such as "version: 9222 (3c585b3)" or
# "sglang version 0.5.21", or else one that is nothing but a version, as in "Python 3.12.1".
_VERSION_LINES = (r"(?i)^([\w.-]+ )?version( is)?:? v?\d.*$", r"^([\w.-]+ )?v?\d+\.\d+\S*$")
# Runs that older versions stored under HAMi have its last log line as their engine's version.
_HAMI_LOG_LINE = "[HAMI-core"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A Python exception, the "error: ..." of an argument parser, of CUDA or of llama.cpp, or the line
# in which llama.cpp says why it has found no GPU.
_ERROR = re.compile(
    r"\b([\w.]*(Error|Exception)|(CUDA )?error( [\w ]{1,40})?|failed to initialize CUDA): \S.*"
)
_NON_ERROR_LEVEL = re.compile(r"\b(DEBUG|INFO|WARN|WARNING)\b")
_LAST_LINES = 10
_FIRST_ERRORS = 3
_MAX_LINE_CHARS = 1000


class CacheCounters(NamedTuple):
    """An engine's counters of prefix cache hits and lookups, in prompt tokens."""

    prefix_cache_hit_tokens: int | None = None
    prefix_cache_query_tokens: int | None = None

    def since(self, earlier: "CacheCounters | None") -> "CacheCounters":
        """Return each counter's increase since an earlier scrape, or None where that is unknown.

        A counter that the earlier scrape lacks was still 0. Without an earlier scrape, or if a
        counter has fallen, the increase is unknown.
        """
        if earlier is None:
            return CacheCounters()
        steps = (
            None if now is None else now - (then or 0)
            for now, then in zip(self, earlier, strict=True)
        )
        return CacheCounters(*(None if step is None or step < 0 else step for step in steps))


def cache_counters(page: str, metrics: EngineMetrics) -> CacheCounters:
    """Read the prefix cache's counters from an engine's metrics page."""
    terms = (metrics.cache_hit_tokens, metrics.cache_query_tokens)
    return CacheCounters(*(_read(page, term) if term else None for term in terms))


def kv_cache_tokens(page: str, metrics: EngineMetrics) -> int | None:
    """Read the KV cache's size in tokens from an engine's metrics page, if it is there.

    The engine's template lists products of metrics, and the first whose factors are all on the page
    is used.
    """
    for product in metrics.kv_cache_tokens:
        factors = [_read(page, term.strip()) for term in product.split("*")]
        if all(factors):
            return _if_plausible(math.prod(filter(None, factors)))
    return None


def _if_plausible(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= _MAX_TOKENS else None


def _read(page: str, term: str) -> int | None:
    return _if_plausible(_parse_term(page, term))


def _parse_term(page: str, term: str) -> int | None:
    """Return the value that `term` names on a metrics page, or None if it cannot be read.

    On a JSON page, `term` is a dotted path. On a Prometheus page, `name` is the sum of that
    metric's samples, and `name{label}` is the value of a label.
    """
    try:
        if page.lstrip().startswith("{"):
            return int(reduce(getitem, term.split("."), json.loads(page)))
        name, _, label = term.rstrip("}").partition("{")
        # Only this metric's lines are parsed, so that a malformed line elsewhere does no harm.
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


def stated_version(text: str, pattern: str | None) -> str | None:
    """Return the engine version from the first line of `text` that matches, or else None.

    Other lines are never taken, since a preloaded library may print its own around the engine's.
    """
    lines = [line.strip() for line in _COLOUR.sub("", text).replace("\0", "").splitlines()]
    for each in [pattern] if pattern else _VERSION_LINES:
        for line in lines:
            if found := re.search(each, line):
                return (found[1] if pattern and found.re.groups else found[0]) or None
    return None


def known_versions(versions: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored software versions, dropping the engine's if it could not be read."""
    engine = str(versions.get("engine") or UNKNOWN_VERSION)
    is_known = engine != UNKNOWN_VERSION and _HAMI_LOG_LINE not in engine
    return {name: value for name, value in versions.items() if name != "engine" or is_known}


def log_excerpt(log: str) -> str:
    """Return the first errors in a log and its last lines, each under a heading.

    The end alone is not enough: vLLM's engine core dies first, and its API server then prints a
    long traceback that only says "See root cause above".
    """
    lines = [line[:_MAX_LINE_CHARS] for line in _COLOUR.sub("", log).splitlines()]
    end = "\n".join(lines[-_LAST_LINES:])
    errors = dict.fromkeys(
        found[0]
        for line in lines[:-_LAST_LINES]
        if (found := _ERROR.search(line)) and not _NON_ERROR_LEVEL.search(line, 0, found.start())
    )
    first = "\n".join([error for error in errors if error not in end][:_FIRST_ERRORS])
    sections = {"The first errors in its log": first, "The end of its log": end}
    return "\n".join(f"{heading}:\n{text}" for heading, text in sections.items() if text)
