"""Formats numbers, settings and names for people to read."""

from cotenant.common.text import UNKNOWN, number
from cotenant.reporting.formats import AnyRow

_SIMULATION_TITLES = {
    "place": "Placement",
    "burst": "Queueing and cloud bursting",
    "size": "Fleet size",
}


def amount(value: float | None) -> str:
    """Format a whole number without decimals, and any other to three significant digits."""
    return f"{value:,.0f}" if value is not None and value == round(value) else number(value)


def percent(ratio: float | None) -> str:
    """Format a ratio as a percentage, so that 0.5 gives "50.0%"."""
    if ratio is None:
        return UNKNOWN
    return f"{100 * ratio:.1f}%" if ratio < 10 else f"{number(100 * ratio)}%"


def as_typed(value: object) -> str:
    """Format a setting as a user would type it: 2.0 as "2", and a list with commas."""
    if isinstance(value, list):
        return ", ".join(map(as_typed, value)) or "none"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.6g}"
    return "none" if value is None or value == "" else str(value)


def words(name: str) -> str:
    """Turn a code into words, so that "misses_slo" gives "misses SLO"."""
    return name.replace("_", " ").replace("slo", "SLO", name.endswith("_slo"))


def simulation_title(simulation: AnyRow) -> str:
    """Return a simulation's title. A placement with no cases only analyses stranded capacity."""
    is_analysis = simulation["kind"] == "place" and not simulation["planned_cases"]
    return "Stranded capacity" if is_analysis else _SIMULATION_TITLES[simulation["kind"]]
