"""Numbers, lists, loads and audit flags in the words that every output uses."""

from collections.abc import Iterable

from cotenant.common.text import listed

# Each completes the sentence "It is excluded because ...".
_CAUSES = {
    "busy_host": "the machine was busy with other work",
    "cache_hits": "prompts were read from the prefix cache",
    "differing_energy_method": "energy was measured by different methods",
    "differing_setup": "its hardware or software differs from that of other runs",
    "errors": "requests failed",
    "few_requests": "there were too few requests",
    "foreign_process": "another process used the GPU",
    "incomplete": "the records of its requests are incomplete",
    "load_not_reached": "the load that was asked for was not reached",
    "long_outputs": "replies were longer than asked for",
    "low_energy_coverage": "energy was measured for too little of the time",
    "low_overlap": "the tenants were not under load at the same time",
    "mean_of_percentiles": "percentiles were averaged over tenants",
    "mode_not_proven": "the sharing mode was not verified",
    "no_tokens": "it generated no tokens",
    "saturated_generator": "the load generator could not keep up",
    "short_outputs": "replies were shorter than asked for",
    "short_window": "the measurement window was too short",
    "stray_load": "another load ran beside it",
    "throttling": "the GPU was throttled",
    "unequal_kv_cache": "the KV caches differ in size",
}


def at_loads(loads: Iterable[float], is_open_loop: bool) -> str:
    """Name loads with their unit, such as "at 2 and 4 concurrent requests"."""
    numbers = [f"{load:g}" for load in sorted(set(loads))]
    requests = "request" if numbers == ["1"] else "requests"
    return f"at {listed(numbers)} {f'{requests}/s' if is_open_loop else f'concurrent {requests}'}"


def causes(flags: Iterable[str]) -> str:
    """Say why these flags exclude a metric, as a clause that can follow "because"."""
    return listed(
        _CAUSES.get(flag, f"the audit found {flag.replace('_', ' ')}") for flag in sorted(flags)
    )


def sentence(text: str) -> str:
    """End the text with one full stop."""
    return f"{text.strip().rstrip('.')}."
