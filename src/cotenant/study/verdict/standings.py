"""Where each arm stands, given the user's goal: the data behind the recommendation.

What an arm's own fault trials show of its isolation. Nothing is taken from another arm.

The Pareto frontier over density, latency, throughput and isolation.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, permutations
from typing import Any

from cotenant.common.text import listed
from cotenant.config.goal import Goal
from cotenant.study.verdict.arms import Arm, by_scenario
from cotenant.study.verdict.capacity import (
    LOST_ROUNDS,
    MET_ABOVE,
    MISSED_BELOW,
    Capacity,
    common_throughput,
)
from cotenant.study.verdict.comparisons import Pairing, slo_limits
from cotenant.study.verdict.facts import Study
from cotenant.study.verdict.isolation import LEVELS, Finding, isolation_of
from cotenant.study.verdict.readings import Readings, estimate
from cotenant.study.verdict.statistics import ALPHA, holm
from cotenant.study.verdict.wording import at_loads
from cotenant.warehouse.formulas import cost_per_million_tokens

# In the order in which they are listed.
STANDINGS = (
    "recommended",
    "leads",
    "only_candidate",
    "too_close_to_call",
    "at_least",
    "trails",
    "behind",
    "untested",
    "misses_slo",
    "ruled_out",
    "not_ranked",
)
THE_HIGHEST = "the highest"
# By a caveat's code, why the highest arm is not recommended.
_DOUBTS = {
    LOST_ROUNDS: "some of its rounds gave no result",
    MISSED_BELOW: "it missed the SLO at a lower load",
    "slo_from_few_requests": "on too few requests to be sure",
}
# A standing, and the reason for it.
Place = tuple[str, str]


def standing_rows(
    study: Study,
    capacities: Mapping[Arm, Capacity],
    goal_of: Callable[[Arm], Goal],
    readings: Readings,
) -> list[dict[str, Any]]:
    rows = []
    for peers in by_scenario(capacities).values():
        goal = goal_of(peers[0])
        found = {arm: capacities[arm] for arm in peers}
        # Then more tenants within the SLO is the very thing that is asked for.
        per_tenant = goal.has_slo and study.settings.get("load_per") == "tenant"
        if per_tenant:
            _carry_misses_up(found)
        places = {arm: place for arm in peers if (place := _why_out(arm, found[arm], goal))}
        entrants = {arm: found[arm] for arm in peers if arm not in places}
        unknown = [arm.name for arm, (standing, _) in places.items() if standing == "not_ranked"]
        unknown += study.absent_arms
        if entrants:
            leader, others = _race(entrants, study.margin_pct, goal.has_slo, per_tenant)
            doubt = _doubt(study, found[leader], others, unknown)
            place = (
                _leaders_place(others, doubt)
                if others
                else _lone_place(doubt, goal, bool(places), bool(unknown))
            )
            places |= others | {leader: place}
        own = [_row(arm, found[arm], places[arm], goal, readings) for arm in peers]
        rows += sorted(own, key=lambda r: (STANDINGS.index(r["standing"]), -(r["throughput"] or 0)))
    return rows


def _carry_misses_up(found: Mapping[Arm, Capacity]) -> None:
    """A search that misses with some count never tries a higher one in that round."""
    for fewer, more in permutations(found, 2):
        is_same = fewer.variant | {"tenants": None} == more.variant | {"tenants": None}
        if is_same and (fewer.tenants or 0) < (more.tenants or 0):
            for number in found[fewer].misses.keys() - found[more].best.keys():
                found[more].misses.setdefault(number, f"{fewer.tenants} tenants already missed it")


def _why_out(arm: Arm, capacity: Capacity, goal: Goal) -> Place | None:
    needed: Finding | None = getattr(isolation_of(arm), goal.isolation, None)
    if needed and needed.holds is False:
        return "ruled_out", needed.reason
    if misses := list(capacity.misses.values()):
        rounds = len(misses) + len(capacity.best)
        return "misses_slo", f"in {len(misses)} of {rounds} rounds: " * (rounds > 1) + misses[0]
    if needed and needed.holds is None:
        return "untested", needed.reason
    if not capacity.best:
        return "not_ranked", next(iter(capacity.doubts), "no throughput was measured")
    return None


def _race(
    entrants: Mapping[Arm, Capacity], margin_pct: float, has_slo: bool, per_tenant: bool
) -> tuple[Arm, dict[Arm, Place]]:
    """Return the highest arm, and the places of the others.

    The leader is picked after the fact, so the tests of all pairs are adjusted together.
    """
    values = {arm: estimate(own.best).value for arm, own in entrants.items()}
    leader, *others = order = sorted(entrants, key=lambda arm: -values[arm])
    pairings = {
        (first, second): Pairing.of(entrants[first].best, entrants[second].best)
        for first, second in combinations(order, 2)
    }
    tests = {pair: each.spread for pair, each in pairings.items() if each and each.spread}
    adjusted = dict(zip(tests, holm([each.p_different() for each in tests.values()]), strict=True))

    places, limit_is_sought = {}, has_slo and not per_tenant
    for arm in others:
        pair, load = (leader, arm), entrants[leader].load or 0
        load *= (arm.tenants or 1) / (leader.tenants or 1) if per_tenant else 1
        gap_pct = 100 * (1 - values[arm] / values[leader]) if values[leader] else 0
        gap = f"{gap_pct:.1f}% below {leader.name}"
        if gap_pct < margin_pct:
            places[arm] = "too_close_to_call", f"{gap}, within the margin of {margin_pct:g}%"
        elif entrants[arm].is_unknown_at(load):
            there = at_loads([load], arm.is_open_loop)
            places[arm] = "at_least", f"{gap}, but it has no usable result {there}"
        elif entrants[arm].has_caveat(MET_ABOVE):
            places[arm] = "at_least", f"{gap}, but it also met the SLO above its first miss"
        elif limit_is_sought and entrants[arm].has_no_miss:
            places[arm] = "at_least", f"{gap}, but its limit was not reached"
        elif pair not in tests:
            places[arm] = "trails", f"{gap}, with no interval"
        elif adjusted[pair] <= ALPHA and tests[pair].mean > 0:
            places[arm] = "behind", gap
        else:
            places[arm] = "too_close_to_call", f"{gap}, which may be noise; more rounds would tell"
    return leader, places


def _doubt(
    study: Study, leader: Capacity, others: Mapping[Arm, Place], unknown: Sequence[str]
) -> str | None:
    """Say why the highest arm cannot be recommended, as a clause that can follow "but"."""
    standings = {standing for standing, _ in others.values()}
    named = listed(unknown) if 0 < len(unknown) <= 2 else f"{len(unknown)} others"
    doubts = {
        **{text: leader.has_caveat(code) for code, text in _DOUBTS.items()},
        f"{named} cannot be ranked": bool(unknown),
        "another may do better at a higher load": "at_least" in standings,
        "with no interval to say how surely": "trails" in standings,
        # To stop when the verdicts look good would break their error rate.
        "the result is provisional": study.status != "succeeded",
    }
    return next((text for text, holds in doubts.items() if holds), None)


def _leaders_place(others: Mapping[Arm, Place], doubt: str | None) -> Place:
    if any(standing == "too_close_to_call" for standing, _ in others.values()):
        return "too_close_to_call", "the highest, but not clearly so"
    if doubt:
        return "leads", f"{THE_HIGHEST}, but {doubt}"
    return "recommended", "clearly the highest"


def _lone_place(doubt: str | None, goal: Goal, others_are_out: bool, has_unranked: bool) -> Place:
    """Place an arm that has no rival left in the race, and so does not lead it."""
    if goal.has_slo and doubt:
        doubt = doubt.replace("it missed the SLO", "missed it")
        return "only_candidate", f"it met the SLO, but {doubt}"
    if has_unranked:
        return "only_candidate", "it is the only configuration that can be ranked"
    if not (goal.has_slo or others_are_out):
        return "only_candidate", "it is the only configuration here"
    if doubt:
        return "only_candidate", f"it is the only one that qualifies, but {doubt}"
    return "recommended", "the only one that qualifies"


def _row(
    arm: Arm, capacity: Capacity, place: Place, goal: Goal, readings: Readings
) -> dict[str, Any]:
    rounds_met = len(capacity.best)
    # The rounds that happened to meet the SLO say nothing of an arm that misses it in others.
    capacity = Capacity() if capacity.misses else capacity
    best = list(capacity.best.values())
    found = estimate(capacity.best) if best else None
    isolation = isolation_of(arm)
    same_limits = (goal.slo_ttft_ms, goal.slo_itl_ms) == slo_limits(arm)
    return arm.labels | {
        "standing": place[0],
        "reason": place[1],
        "load": capacity.load,
        "figure": best[0].figure if best else None,
        "throughput": found and found.value,
        "throughput_low": found and found.low,
        "throughput_high": found and found.high,
        "rounds": rounds_met,
        "goodput_tokens_per_s": capacity.mean("goodput_tokens_per_s", readings)
        if same_limits and goal.has_slo
        else None,
        "fairness": capacity.mean("fairness", readings),
        "joules_per_token": capacity.mean("joules_per_token", readings),
        "cost_per_million_tokens": cost_per_million_tokens(
            goal.price_per_hour, found.value if found else None
        ),
        "isolation": isolation.level,
        "isolation_reason": isolation.reason,
    }


Row = dict[str, Any]


def frontier_rows(arms: Sequence[Arm], readings: Readings) -> list[Row]:
    """One for each arm and load whose throughput and latency can both be ranked."""
    rows = []
    for peers in by_scenario(arms).values():
        # The tail, unless too few requests would keep an entry out that the median lets in.
        by_latency = (list(_entries(peers, f"ttft_p{rank}_ms", readings)) for rank in (99, 50))
        entries = max(by_latency, key=len)
        scores = [_score(entry) for entry in entries]
        for entry, own in zip(entries, scores, strict=True):
            better = (e for e, score in zip(entries, scores, strict=True) if _beats(score, own))
            best = max(better, key=_score, default=None)
            rows.append(
                entry
                | {
                    "on_frontier": best is None,
                    "dominated_by": best and f"{best['arm']} at load {best['load']:g}",
                }
            )
    return rows


def _entries(arms: Sequence[Arm], latency: str, readings: Readings) -> Iterator[Row]:
    throughput = common_throughput(arms)
    for arm in arms:
        known = readings.of(arm)
        for load in (load for load, figure in known if figure == latency):
            if (load, throughput) not in known:
                continue
            rate, wait = estimate(known[load, throughput]), estimate(known[load, latency])
            if not (rate.barred_by or wait.barred_by):
                yield arm.labels | {
                    "load": load,
                    "throughput_figure": throughput,
                    "throughput": rate.value,
                    "latency_figure": latency,
                    "latency_ms": wait.value,
                    "isolation": isolation_of(arm).level,
                }


def _score(entry: Mapping[str, Any]) -> tuple[float, ...]:
    """More is better in each place."""
    isolation = LEVELS.index(entry["isolation"])
    return entry["throughput"], -entry["latency_ms"], entry["tenants"] or 0, isolation


def _beats(score: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return score != other and all(own >= theirs for own, theirs in zip(score, other, strict=True))
