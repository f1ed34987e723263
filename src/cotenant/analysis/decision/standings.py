"""Where each arm stands, given the user's goal: the data behind the recommendation."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import median_low
from typing import Any

from cotenant.analysis.decision.arms import Arm, by_scenario
from cotenant.analysis.decision.capacity import Capacity, capacities
from cotenant.analysis.decision.isolation import Finding, isolation_of
from cotenant.analysis.decision.readings import Readings, estimate
from cotenant.analysis.decision.statistics import ALPHA, holm
from cotenant.analysis.decision.verdicts import Pairing
from cotenant.spec.goal import Goal

# In the order in which they are listed.
STANDINGS = (
    "recommended",
    "leads",
    "too_close_to_call",
    "trails",
    "behind",
    "untested",
    "misses_slo",
    "ruled_out",
    "not_ranked",
)
# A standing, and the reason for it.
Place = tuple[str, str]


def standing_rows(
    arms: Sequence[Arm], goal: Goal, readings: Readings, margin_pct: float
) -> list[dict[str, Any]]:
    rows = []
    for peers in by_scenario(arms).values():
        found = capacities(peers, goal, readings)
        places = {arm: place for arm in peers if (place := _why_out(arm, found[arm], goal))}
        places |= _race({arm: found[arm] for arm in peers if arm not in places}, margin_pct)
        own = [_row(arm, found[arm], places[arm], goal) for arm in peers]
        rows += sorted(own, key=lambda r: (STANDINGS.index(r["standing"]), -(r["throughput"] or 0)))
    return rows


def _why_out(arm: Arm, capacity: Capacity, goal: Goal) -> Place | None:
    needed: Finding | None = getattr(isolation_of(arm), goal.isolation, None)
    if needed and needed.holds is False:
        return "ruled_out", needed.reason
    if misses := capacity.misses:
        rounds = len(misses) + len(capacity.best)
        return "misses_slo", f"in {len(misses)} of {rounds} rounds: " * (rounds > 1) + misses[0]
    if needed and needed.holds is None:
        return "untested", needed.reason
    if not capacity.best:
        return "not_ranked", next(iter(capacity.doubts), "it has no point")
    return None


def _race(entrants: Mapping[Arm, Capacity], margin_pct: float) -> dict[Arm, Place]:
    """The leader is picked after the fact, so the tests of all pairs are adjusted together."""
    if not entrants:
        return {}
    values = {arm: estimate(own.best).value for arm, own in entrants.items()}
    leader, *others = order = sorted(entrants, key=lambda arm: -values[arm])
    pairings = {
        (first, second): Pairing.of(entrants[first].best, entrants[second].best)
        for first, second in combinations(order, 2)
    }
    tests = {pair: each.spread for pair, each in pairings.items() if each and each.spread}
    adjusted = dict(zip(tests, holm([each.p_different() for each in tests.values()]), strict=True))

    places = {}
    for arm in others:
        pair = leader, arm
        gap_pct = 100 * (1 - values[arm] / values[leader]) if values[leader] else 0
        gap = f"{gap_pct:.1f}% below {leader.name}"
        if gap_pct < margin_pct:
            places[arm] = "too_close_to_call", f"{gap}, within the margin of {margin_pct:g}%"
        elif pair not in tests:
            places[arm] = "trails", f"{gap}, with no interval"
        elif adjusted[pair] <= ALPHA and tests[pair].mean > 0:
            places[arm] = "behind", gap
        else:
            places[arm] = "too_close_to_call", f"{gap}, which may be noise"
    return places | {leader: _leaders_place({standing for standing, _ in places.values()})}


def _leaders_place(others: set[str]) -> Place:
    if "too_close_to_call" in others:
        return "too_close_to_call", "the highest, but not clearly so"
    if "trails" in others:
        return "leads", "the highest, with no interval to confirm it"
    if others:
        return "recommended", "clearly the highest"
    return "recommended", "the only one that qualifies"


def _row(arm: Arm, capacity: Capacity, place: Place, goal: Goal) -> dict[str, Any]:
    best = list(capacity.best.values())
    found = estimate(capacity.best) if best else None
    isolation, ran_with = isolation_of(arm), Goal.among(arm.example.settings)
    same_limits = (goal.slo_ttft_ms, goal.slo_itl_ms) == (ran_with.slo_ttft_ms, ran_with.slo_itl_ms)
    is_priced = found and found.value and goal.price_per_hour
    return arm.labels | {
        "standing": place[0],
        "reason": place[1],
        "caveats": sorted(capacity.caveats),
        "load": median_low(each.points[0].load for each in best) if best else None,
        "figure": best[0].figure if best else None,
        "throughput": found and found.value,
        "throughput_low": found and found.low,
        "throughput_high": found and found.high,
        "rounds": len(best),
        "goodput_tokens_per_s": capacity.mean("goodput_tokens_per_s") if same_limits else None,
        "fairness": capacity.mean("fairness"),
        "joules_per_token": capacity.mean("joules_per_token"),
        "cost_per_million_tokens": (
            goal.price_per_hour * 1e6 / 3600 / found.value if found and is_priced else None
        ),
        "isolation": isolation.level,
        "isolation_reason": isolation.reason,
    }
