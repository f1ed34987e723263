"""Suggests the run that would measure what a sizing lacks."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from cotenant.config.identity import STUDY_DAG_ID
from cotenant.config.params import MAX_DURATION_S, MAX_RATE, MIN_RATE
from cotenant.planning.sizing.configurations import Group, SharingConfig
from cotenant.planning.sizing.latency_curve import POINT_LENGTHS_PER_WAIT

_ROUNDS = 5
_SHORTEST_S = 60
_MOST_IN_FLIGHT = 4096


def gap_run(
    group: Group, config: SharingConfig | None, loads: Sequence[float] = (), start: float = 0
) -> str:
    """Return the arguments of the `cotenant` command that would measure a configuration.

    The run measures `loads` on each tenant, or without them searches for the limit from `start`. An
    imported configuration cannot be run here, so it gets a description instead.
    """
    start = start or min(group.highest_load, 8 if group.work.is_closed else 1)
    if config and config.example.origin != "measured":
        load = group.work.load_in_words(min(loads, default=group.highest_load))
        return f"a run of {config.name}, with {config.tenants} on a device and {load} for each"
    tenants = config.tenants if config else 1
    params: dict[str, Any] = {"rounds": _ROUNDS}
    if config:
        arm = {"mode": config.example.mode} | dict(config.deployment)
        if group.work.is_closed:
            arm.pop("concurrency", None)
        params = {"site": arm.pop("site", None), "arms": [arm]} | params
    params |= group.work._asdict() | {"burstiness": None}
    params |= _load(group, tenants, loads, start)
    return run_words(params | group.goal.model_dump(exclude_defaults=True))


def run_words(params: Mapping[str, Any]) -> str:
    """Return the arguments of `cotenant` that start a study with these params, shell-quoted."""
    words = ["run", STUDY_DAG_ID]
    for name, value in params.items():
        if value is not None:
            plain = int(value) if isinstance(value, float) and value.is_integer() else value
            is_word = isinstance(plain, str) and plain.replace("-", "").replace("_", "").isalnum()
            words += ["--set", f"{name}={plain if is_word else json.dumps(plain)}"]
    return shlex.join(words)


def _load(group: Group, tenants: int, loads: Sequence[float], start: float) -> dict[str, Any]:
    """Return the params that put these loads on each tenant, or that search from `start`."""
    if group.work.is_closed:
        levels = loads or [1, *(start * factor for factor in (1, 2, 4, 8))]
        in_flight = (min(math.ceil(each), _MOST_IN_FLIGHT // tenants) * tenants for each in levels)
        return {"concurrency": sorted(set(in_flight))}
    rates = {
        min(max(_rounded_down(each * tenants), MIN_RATE), MAX_RATE) for each in loads or [start]
    }
    # Enough requests for the percentile, and enough time for a queue to show.
    requests = 100 / max(100 - group.goal.slo_percentile, 0.1)
    wait_s = POINT_LENGTHS_PER_WAIT * group.goal.slo_ttft_ms / 1000
    duration_s = max(requests * tenants / max(rates), wait_s, 3 * tenants / min(rates), _SHORTEST_S)
    return {
        "rates": sorted(rates),
        "search": None if loads else "rate",
        "burstiness": None if group.work.burstiness == 1 else group.work.burstiness,
        "duration_s": min(math.ceil(duration_s), MAX_DURATION_S),
        "trials": 1,
    }


def _rounded_down(rate: float) -> float:
    """Round a rate down to three decimals, so that the wanted load lies within those measured."""
    return math.floor(rate * 1000 + 1e-6) / 1000
