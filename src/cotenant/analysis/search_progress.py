"""What a rate search measures next. It depends only on the stored points, so it can resume."""

from collections.abc import Mapping

from cotenant.spec.levels import Level
from cotenant.spec.params import RunParams
from cotenant.spec.rate_search import DEFAULT_START, next_rate, usable_rates


def next_level(params: RunParams, met: Mapping[Level, bool]) -> Level | None:
    """`met` says, of each level measured, whether it was shown to meet the SLO on every device."""
    by_rate = {}
    for rate in sorted({level.load for level in met}):
        levels = [Level(trial, rate, params.arrival) for trial in range(1, params.trials + 1)]
        if missing := [level for level in levels if level not in met]:
            return missing[0]
        by_rate[rate] = all(met[level] for level in levels)
    start = params.rates[0] if params.rates else DEFAULT_START
    chosen = next_rate(usable_rates(params), start, by_rate)
    return None if chosen is None else Level(1, chosen, params.arrival)
