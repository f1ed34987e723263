"""The recommendation in plain words, from the standings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from cotenant.analysis.decision.figures import FIGURES
from cotenant.analysis.decision.standings import THE_HIGHEST
from cotenant.report.wording import listed, number
from cotenant.spec.goal import Goal

Standing = Mapping[str, Any]
_ON_TOP = ("recommended", "leads", "too_close_to_call")
_IN_THE_RACE = (*_ON_TOP, "at_least", "trails", "behind")
_OUT = {
    "ruled_out": "Ruled out",
    "untested": "Isolation untested",
    "misses_slo": "Misses the SLO",
    "not_ranked": "Cannot be ranked",
}
_BESIDE_A_FAULT = {
    "isolated": "Its tenants are isolated",
    "survives_crashes": "Its tenants survive each other's crashes",
    "exposed": "Its tenants can harm each other",
    "untested": "What a crash does to its other tenants is not known",
}


class Advice(NamedTuple):
    scenario: str
    # use, leads, too_close_to_call, none_meets or cannot_tell.
    answer: str
    arms: list[str]
    headline: str
    sentences: list[str]


def advise(standings: Sequence[Standing], goal: Goal) -> list[Advice]:
    """One for each scenario. The standings are in their order, the best first."""
    groups = groupby(standings, key=lambda row: row["scenario"])
    return [_advice(scenario, list(rows), goal) for scenario, rows in groups]


def _advice(scenario: str, rows: Sequence[Standing], goal: Goal) -> Advice:
    racing = [row for row in rows if row["standing"] in _IN_THE_RACE]
    names = [row["arm"] for row in rows if row["standing"] in _ON_TOP]
    open_questions = [row["arm"] for row in rows if row["standing"] in ("untested", "not_ranked")]
    if not racing and open_questions:
        answer, headline = "cannot_tell", "No mode is shown to meet this."
    elif not racing:
        answer, headline = "none_meets", "No mode meets this."
    elif len(names) > 1:
        answer, headline = "too_close_to_call", f"Too close to call between {listed(names)}."
    elif racing[0]["standing"] == "leads":
        answer, headline = (
            "leads",
            f"{names[0]} leads{racing[0]['reason'].removeprefix(THE_HIGHEST)}.",
        )
    elif len(rows) == 1:
        answer = "use"
        headline = f"{names[0]} {'meets this' if goal.has_slo else 'is the only arm here'}."
    else:
        answer, headline = "use", f"Use {names[0]}."
    sentences = [*(_of_the_race(racing) if racing else []), *_of_the_rest(rows)]
    return Advice(scenario, answer, names, headline, sentences)


def _of_the_race(racing: Sequence[Standing]) -> Iterator[str]:
    first, *others = racing
    shares = (first["tenants"] or 0) > 1
    yield f"{_delivers(first)} {_beside_a_fault(first)}" if shares else _delivers(first)
    if first["caveats"]:
        yield f"Note that {'; and that '.join(first['caveats'])}."
    if others:
        yield f"Next is {others[0]['arm']}, {others[0]['reason']}."
    sharing = next((row for row in racing if (row["tenants"] or 0) > 1), None)
    if sharing and first["tenants"] == 1:
        yield (
            f"{first['arm']} serves one model on a device. If models must share one, the highest "
            f"is {_delivers(sharing, ', which')} {_beside_a_fault(sharing)}"
        )


def _beside_a_fault(row: Standing) -> str:
    return f"{_BESIDE_A_FAULT[row['isolation']]} ({row['isolation_reason']})."


def _delivers(row: Standing, joiner: str = "") -> str:
    text = (
        f"{row['arm']}{joiner} delivers {number(row['throughput'])} {FIGURES[row['figure']].label}"
    )
    if row["throughput_low"] is not None:
        text += (
            f" (95% interval {number(row['throughput_low'])} to {number(row['throughput_high'])},"
            f" from {row['rounds']} rounds)"
        )
    else:
        text += " (one round, so no interval)" if row["rounds"] == 1 else " (no interval)"
    text += f" at load {row['load']:g}"
    if (row["tenants"] or 0) > 1:
        text += f" with {row['tenants']} tenants"
    if row["cost_per_million_tokens"] is not None:
        text += f", at a cost of {number(row['cost_per_million_tokens'])} per million tokens"
    return f"{text}."


def _of_the_rest(rows: Sequence[Standing]) -> Iterator[str]:
    for standing, label in _OUT.items():
        by_reason: dict[str, list[str]] = {}
        for row in (row for row in rows if row["standing"] == standing):
            by_reason.setdefault(row["reason"], []).append(row["arm"])
        parts = [f"{listed(arms)} ({reason})" for reason, arms in by_reason.items()]
        if parts:
            yield f"{label}: {'; '.join(parts)}."
