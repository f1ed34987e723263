"""Reads the KV cache's size and the prefix cache's counters from an engine's own page."""

import json
import math
from functools import reduce
from operator import getitem
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from cotenant.spec.templates import EngineMetrics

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
