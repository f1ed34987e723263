"""Numbers, lists and goals as people read them."""

from collections.abc import Mapping
from typing import Any

from cotenant.common.text import UNKNOWN, listed, number
from cotenant.config.goal import Goal

_SIMULATION_TITLES = {
    "place": "Placement",
    "burst": "Queueing and cloud bursting",
    "size": "Fleet size",
}
_NEEDS = {
    "crashes": "a neighbour's crash must do no harm",
    "slowdowns": "a neighbour must neither harm nor slow it",
}


def amount(value: float | None) -> str:
    """As `number`, but a whole one has no decimals."""
    return f"{value:,.0f}" if value is not None and value == round(value) else number(value)


def percent(ratio: float | None) -> str:
    if ratio is None:
        return UNKNOWN
    return f"{100 * ratio:.1f}%" if ratio < 10 else f"{number(100 * ratio)}%"


def simulation_title(simulation: Mapping[str, Any]) -> str:
    has_cases = simulation["planned_cases"] > 0
    return _SIMULATION_TITLES[simulation["kind"]] if has_cases else "Stranded capacity"


def words(name: str) -> str:
    return name.replace("_", " ").replace("slo", "SLO", name.endswith("_slo"))


def goal_in_words(goal: Goal) -> str:
    limits = [
        *([f"{goal.slo_ttft_ms:g} ms to the first token"] if goal.slo_ttft_ms else []),
        *([f"{goal.slo_itl_ms:g} ms between tokens"] if goal.slo_itl_ms else []),
    ]
    slo = (
        f"{goal.slo_percentile:g}% of every tenant's requests within {listed(limits)}"
        if limits
        else "no limit on latency"
    )
    need = _NEEDS.get(goal.isolation, "no need for isolation")
    return f"The most tokens from one device, with {slo}; {need}."
