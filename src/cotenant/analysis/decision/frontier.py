"""The Pareto frontier over density, latency, throughput and isolation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cotenant.analysis.decision.arms import Arm, by_scenario
from cotenant.analysis.decision.capacity import common_throughput
from cotenant.analysis.decision.isolation import LEVELS, isolation_of
from cotenant.analysis.decision.readings import Readings, estimate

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
