"""Flags a point whose records show it to be invalid. A flagged point is stored but not ranked."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from cotenant.benchmark.metrics import generator
from cotenant.benchmark.metrics.records import TenantLoad
from cotenant.benchmark.metrics.request_metrics import PointMetrics, Window, sending_window

MAX_ERROR_RATE = 0.01
MIN_OUTPUT_FRACTION = 0.98
MAX_OUTPUT_FRACTION = 1.25
MIN_OVERLAP = 0.8
MAX_EDGE_ERROR_PCT = 25
MIN_KV_CACHE_RATIO = 0.9
# An overloaded server causes these flags. In an open loop they are a result, and fail no run.
OVERLOAD_FLAGS = frozenset({"errors", "short_window"})
LOAD_NOT_REACHED = "load_not_reached"
SATURATED_GENERATOR = "saturated_generator"
# These flags mean that the load generator was the limit. They fail no run with a usable point.
GENERATOR_FLAGS = frozenset({LOAD_NOT_REACHED, SATURATED_GENERATOR})


def flag_point(loads: Sequence[TenantLoad], figures: PointMetrics) -> dict[str, str]:
    """Return the flags that a point's records call for, each with its reason."""
    reasons: dict[str, list[str]] = {}
    for load in loads:
        for flag, reason in (*_record_flags(load), *_window_flags(load, figures.window)):
            reasons.setdefault(flag, []).append(f"{load.tenant}: {reason}")
    if abs(error_pct := figures.edge_error_pct or 0) > MAX_EDGE_ERROR_PCT:
        is_open = loads[0].phase.is_open
        reasons.setdefault("short_window", []).append(
            f"{-error_pct:.0f}% of the tokens came after the window: the device is overloaded, "
            "or the window too short"
            if is_open
            else f"requests cut by the window's edges move tokens_per_s by {error_pct:+.0f}%; "
            "measure for longer"
        )
    flags = {flag: "; ".join(found) for flag, found in reasons.items()}
    return dict(sorted((flags | _generator_flags(loads)).items()))


def flag_unequal_caches(
    sizes: Mapping[str, int | None], kinds: Mapping[str, Hashable]
) -> dict[str, str]:
    """Return a flag if tenants of one kind, configured alike, differ in KV cache size."""
    for kind in dict.fromkeys(kinds.values()):
        known = {name: size for name, size in sizes.items() if size and kinds[name] == kind}
        if known and min(known.values()) < MIN_KV_CACHE_RATIO * max(known.values()):
            listed = ", ".join(f"{name} has {size}" for name, size in known.items())
            return {"unequal_kv_cache": f"equal tenants differ in tokens of KV cache: {listed}"}
    return {}


def _generator_flags(loads: Sequence[TenantLoad]) -> dict[str, str]:
    """Return the flags that follow from the load generator's report, which only our runs have."""
    if not generator.has_report(loads):
        return {}
    # If a closed loop's requests fail at once, few are in flight, and the generator is not to
    # blame.
    served = [load for load in loads if load.phase.is_open or not _has_errors(load)]
    found = {
        LOAD_NOT_REACHED: generator.why_not_reached(served),
        SATURATED_GENERATOR: generator.why_delayed(loads),
    }
    return {flag: f"{why}. {generator.remedy(loads)}" for flag, why in found.items() if why}


def _has_errors(load: TenantLoad) -> bool:
    return len(load.measured) - len(load.successes) > MAX_ERROR_RATE * len(load.measured)


def _record_flags(load: TenantLoad) -> Iterator[tuple[str, str]]:
    """Yield a flag and a reason for a tenant's errors, missing records or wrong reply lengths."""
    recorded, successes = len(load.measured), load.successes
    if _has_errors(load):
        failed = recorded - len(successes)
        first = load.measured.take(~load.measured.succeeded)[0].error_type
        yield "errors", f"{failed} of {recorded} requests failed (first: {first})"
    if load.phase.cancelled:
        yield "incomplete", "the load was not seen to run to its end"
    elif load.phase.sent not in (None, recorded):
        yield "incomplete", f"{load.phase.sent} requests were sent, but {recorded} recorded"
    elif load.offered > recorded and not load.phase.generator:
        yield "incomplete", f"{load.offered} requests were due, but {recorded} sent"
    counted = successes.take(~np.isnan(successes.output_tokens))
    if len(counted) < len(successes):
        yield "incomplete", f"{len(successes) - len(counted)} replies have no token count"
    scheduled = counted.scheduled(load.phase.asked_tokens)
    asked = int(np.where(scheduled, scheduled, load.asked_output_tokens or 0).sum())
    given = int(counted.output_tokens.sum())
    if not asked:
        return
    mean, wanted = given / len(counted), round(asked / len(counted), 1)
    lengths = f"replies have {mean:.1f} tokens on average, not {wanted:g}"
    if given < MIN_OUTPUT_FRACTION * asked:
        yield "short_outputs", lengths
    # An engine may count one extra token for the end of the text. Points without the generator's
    # report were stored before this flag existed, or imported, and do not get it.
    elif given > MAX_OUTPUT_FRACTION * asked + len(counted) and load.phase.generator:
        yield "long_outputs", f"{lengths}: the engine ignores max_tokens"


def _window_flags(load: TenantLoad, window: Window | None) -> Iterator[tuple[str, str]]:
    """Yield a flag and a reason if the common window holds too little of a tenant's load."""
    sending = sending_window(load)
    if window is None or sending is None:
        yield "short_window", "there is no time at which every tenant was sending"
    elif (overlap := window.length_s / sending.length_s) < MIN_OVERLAP:
        yield "short_window", f"the common window covers only {overlap:.0%} of its load"
    elif load.phase.is_open:
        if not load.offered:
            yield "short_window", "no request was due to it"
    elif not window.contains_each(load.successes.last_token_ns).any():
        yield (
            "short_window",
            f"no request was completed within the window of {window.length_s:.1f} s",
        )
