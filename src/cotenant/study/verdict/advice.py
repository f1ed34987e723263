"""Turns the standings into a recommendation in plain words."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cotenant.common.text import listed, number
from cotenant.config.params import Goal
from cotenant.study.verdict.arms import ONLY_SCENARIO, Arm, by_scenario
from cotenant.study.verdict.caveats import status_sentence
from cotenant.study.verdict.facts import FIGURES, StudyFacts
from cotenant.study.verdict.rows import Answer, RankingRow
from cotenant.study.verdict.standings import RankedArm
from cotenant.study.verdict.wording import at_loads

_ON_TOP = ("recommended", "leads", "only_candidate", "too_close_to_call")
_QUALIFYING = (*_ON_TOP, "at_least", "trails", "behind")
_DISQUALIFIED = {
    "ruled_out": "Ruled out",
    "untested": "Isolation untested",
    "misses_slo": "Misses the SLO",
    "not_ranked": "Cannot be ranked",
}
_ISOLATION_SENTENCES = {
    "isolated": "Its tenants are isolated",
    "survives_crashes": "Its tenants survive each other's crashes",
    "exposed": "Its tenants can harm each other",
    "untested": "What a crash does to its other tenants is not known",
}


class Advice(NamedTuple):
    """The recommendation for one scenario. `arms` are the arms that share the top place."""

    scenario: str
    answer: Answer
    arms: list[str]
    headline: str
    sentences: list[str]


def advise(
    study: StudyFacts,
    arms: Sequence[Arm],
    ranking: Sequence[RankedArm],
    goal_of: Callable[[Arm], Goal],
) -> list[Advice]:
    """Return the recommendation for each scenario. `ranking` must have the best arm first."""
    advice = []
    for scenario, peers in (by_scenario(arms) or {ONLY_SCENARIO: []}).items():
        ranked = [each for each in ranking if each.row["scenario"] == scenario]
        rows = [each.row for each in ranked]
        candidates = [each for each in ranked if each.row["standing"] in _QUALIFYING]
        names = [row["arm"] for row in rows if row["standing"] in _ON_TOP]
        has_slo = bool(peers) and goal_of(peers[0]).has_slo
        answer, headline = (
            _with_a_candidate(ranked, names, study)
            if candidates
            else _without_a_candidate(rows, has_slo, study)
        )
        headline = " ".join(filter(None, [status_sentence(study), headline]))
        sentences = [
            *(_describe_candidates(candidates) if candidates else []),
            *_describe_disqualified(rows),
        ]
        if rows and study.absent_arms:
            sentences.append(f"Not measured: {listed(study.absent_arms)}.")
        advice.append(Advice(scenario, answer, names, headline, sentences))
    return advice


def _without_a_candidate(
    rows: Sequence[RankingRow], has_slo: bool, study: StudyFacts
) -> tuple[Answer, str]:
    standings = {row["standing"] for row in rows}
    if not standings:
        return "cannot_tell", "Nothing has been measured."
    if standings == {"not_ranked"} and not has_slo:
        return "cannot_tell", "No mode can be ranked."
    if _has_open_question(rows, study):
        return "cannot_tell", "No mode is shown to meet this."
    return "none_meets", "No mode meets this."


def _with_a_candidate(
    ranked: Sequence[RankedArm], names: Sequence[str], study: StudyFacts
) -> tuple[Answer, str]:
    rows = [each.row for each in ranked]
    name, standing, reason = rows[0]["arm"], rows[0]["standing"], ranked[0].reason
    if len(names) > 1:
        return "too_close_to_call", f"Too close to call between {listed(names)}."
    if standing == "leads":
        return "leads", f"{name} leads, but {reason.values['reservation']}."
    if standing == "only_candidate":
        opening = "No winner: " if _has_open_question(rows, study) else ""
        return standing, f"{opening}{name} {reason.values['predicate']}."
    return "use", f"Use {name}." if len(rows) > 1 else f"{name} meets this."


def _has_open_question(rows: Sequence[RankingRow], study: StudyFacts) -> bool:
    """Tell whether some arm has neither qualified nor been shown to fail the goal."""
    return bool(study.absent_arms) or any(r["standing"] in ("untested", "not_ranked") for r in rows)


def _describe_candidates(candidates: Sequence[RankedArm]) -> Iterator[str]:
    """Describe the best arm, the runner-up, and the best that shares a device if that differs."""
    first, *others = candidates
    sharing = next((each for each in candidates if (each.row["tenants"] or 0) > 1), None)
    delivers = _throughput_sentence(first)
    yield f"{delivers} {_isolation_sentence(first.row)}" if sharing is first else delivers
    if others:
        yield f"Next is {others[0].row['arm']}, {others[0].reason}."
    if sharing and first.row["tenants"] == 1:
        yield (
            f"{first.row['arm']} serves one model on a device. If models must share one, the "
            f"highest is {_throughput_sentence(sharing, ', which')} "
            f"{_isolation_sentence(sharing.row)}"
        )


def _isolation_sentence(row: RankingRow) -> str:
    return f"{_ISOLATION_SENTENCES[row['isolation']]} ({row['isolation_reason']})."


def _throughput_sentence(ranked: RankedArm, joiner: str = "") -> str:
    row = ranked.row
    # An arm that qualifies always has a capacity.
    assert row["figure"] is not None
    assert row["load"] is not None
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
    text += f" {at_loads([row['load']], ranked.is_open_loop)}"
    if (row["tenants"] or 0) > 1:
        text += f" with {row['tenants']} tenants"
    if row["cost_per_million_tokens"] is not None:
        text += f", at a cost of {number(row['cost_per_million_tokens'])} per million tokens"
    return f"{text}."


def _describe_disqualified(rows: Sequence[RankingRow]) -> Iterator[str]:
    """Yield a sentence for each kind of disqualification, with its arms and their reasons."""
    for standing, label in _DISQUALIFIED.items():
        by_reason: dict[str, list[str]] = {}
        for row in (row for row in rows if row["standing"] == standing):
            by_reason.setdefault(row["reason"], []).append(row["arm"])
        parts = [f"{listed(arms)} ({reason})" for reason, arms in by_reason.items()]
        if parts:
            yield f"{label}: {'; '.join(parts)}."
