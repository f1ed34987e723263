"""The run that cotenant and the plain script both make: one mode, five levels and two tenants."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

LEVELS = (2, 4, 6, 8, 10)
DURATION_S = 20
TENANTS = 2
TOKENS_IN = TOKENS_OUT = 16


class Request(NamedTuple):
    level: int
    tenant: str
    start_ns: int
    end_ns: int


class Turn(NamedTuple):
    """The timings of one run: how long it held the device, its idle gaps and its start spreads."""

    held_s: float
    # The time from each point's last response to the next point's first request.
    gaps_s: list[float]
    # The time between the tenants' first requests, at each point.
    spreads_ms: list[float]


def turn_of(held_s: float, succeeded: Iterable[Request]) -> Turn:
    """Return a run's timings from its successful requests."""
    firsts: dict[int, dict[str, int]] = defaultdict(dict)
    ends: dict[int, int] = defaultdict(int)
    for level, tenant, start_ns, end_ns in succeeded:
        firsts[level][tenant] = min(firsts[level].get(tenant, start_ns), start_ns)
        ends[level] = max(ends[level], end_ns)
    if {level: len(own) for level, own in firsts.items()} != dict.fromkeys(LEVELS, TENANTS):
        raise SystemExit("Not every tenant answered at every level, so the turn gives no figure.")
    in_order = sorted(ends, key=ends.__getitem__)
    return Turn(
        held_s,
        [(min(firsts[later].values()) - ends[one]) / 1e9 for one, later in pairwise(in_order)],
        [(max(own.values()) - min(own.values())) / 1e6 for own in firsts.values()],
    )
