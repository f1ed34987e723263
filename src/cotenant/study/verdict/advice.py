"""The recommendation in plain words, from the standings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cotenant.common.text import listed, number
from cotenant.config.goal import Goal
from cotenant.study.verdict.arms import ONLY_SCENARIO, Arm, by_scenario
from cotenant.study.verdict.caveats import status_sentence
from cotenant.study.verdict.facts import FIGURES, Study
from cotenant.study.verdict.standings import THE_HIGHEST
from cotenant.study.verdict.wording import at_loads

Standing = Mapping[str, Any]
_ON_TOP = ("recommended", "leads", "only_candidate", "too_close_to_call")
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
    # use, leads, only_candidate, too_close_to_call, none_meets or cannot_tell.
    answer: str
    arms: list[str]
    headline: str
    sentences: list[str]


def advise(
    study: Study, arms: Sequence[Arm], standings: Sequence[Standing], goal_of: Callable[[Arm], Goal]
) -> list[Advice]:
    """One for each scenario. The standings are in their order, the best first."""
    found = []
    for scenario, peers in (by_scenario(arms) or {ONLY_SCENARIO: []}).items():
        is_open = {arm.name: arm.is_open_loop for arm in peers}
        rows = [
            {**row, "is_open_loop": is_open[row["arm"]]}
            for row in standings
            if row["scenario"] == scenario
        ]
        racing = [row for row in rows if row["standing"] in _IN_THE_RACE]
        names = [row["arm"] for row in rows if row["standing"] in _ON_TOP]
        has_slo = bool(peers) and goal_of(peers[0]).has_slo
        answer, headline = (
            _with_a_candidate(rows, names, study)
            if racing
            else _without_a_candidate(rows, has_slo, study)
        )
        headline = " ".join(filter(None, [status_sentence(study), headline]))
        sentences = [*(_of_the_race(racing) if racing else []), *_of_the_rest(rows)]
        if rows and study.absent_arms:
            sentences.append(f"Not measured: {listed(study.absent_arms)}.")
        found.append(Advice(scenario, answer, names, headline, sentences))
    return found


def _without_a_candidate(rows: Sequence[Standing], has_slo: bool, study: Study) -> tuple[str, str]:
    standings = {row["standing"] for row in rows}
    if not standings:
        return "cannot_tell", "Nothing has been measured."
    if standings == {"not_ranked"} and not has_slo:
        return "cannot_tell", "No mode can be ranked."
    if _has_open_question(rows, study):
        return "cannot_tell", "No mode is shown to meet this."
    return "none_meets", "No mode meets this."


def _with_a_candidate(
    rows: Sequence[Standing], names: Sequence[str], study: Study
) -> tuple[str, str]:
    name, standing, reason = (rows[0][key] for key in ("arm", "standing", "reason"))
    if len(names) > 1:
        return "too_close_to_call", f"Too close to call between {listed(names)}."
    if standing == "leads":
        return "leads", f"{name} leads{reason.removeprefix(THE_HIGHEST)}."
    if standing == "only_candidate":
        opening = "No winner: " if _has_open_question(rows, study) else ""
        return standing, f"{opening}{name}{reason.removeprefix('it')}."
    return "use", f"Use {name}." if len(rows) > 1 else f"{name} meets this."


def _has_open_question(rows: Sequence[Standing], study: Study) -> bool:
    """Return whether an arm is neither in the race nor shown to fail the goal."""
    return bool(study.absent_arms) or any(r["standing"] in ("untested", "not_ranked") for r in rows)


def _of_the_race(racing: Sequence[Standing]) -> Iterator[str]:
    first, *others = racing
    shares = (first["tenants"] or 0) > 1
    yield f"{_delivers(first)} {_beside_a_fault(first)}" if shares else _delivers(first)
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
    text += f" {at_loads([row['load']], row['is_open_loop'])}"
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
