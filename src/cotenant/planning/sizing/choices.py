"""Chooses among the fleets that would serve one demand."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cotenant.planning.sizing.rows import Fleet


def mark_choices(fleets: Sequence[Fleet]) -> None:
    """Mark the best fleet of each mode, and the recommended ones.

    Fleets of different devices are compared only by cost, never by their counts.
    """
    fitting = [fleet for fleet in fleets if fleet.figures["verdict"] == "fits"]
    for fleet in _cheapest_by(fitting, "mode", "device"):
        fleet.figures["best_of_mode"] = True
    for fleet in cheapest(fitting):
        fleet.figures["recommended"] = not _is_undercut(fleet, fleets)


def cheapest(fleets: Sequence[Fleet]) -> list[Fleet]:
    """Return the cheapest fleet, or without prices the smallest fleet of each kind of device."""
    return _cheapest_by(fleets, "device_kind" if _are_priced(fleets) else "device")


def _are_priced(fleets: Sequence[Fleet]) -> bool:
    return all(fleet.figures["cost_per_hour"] for fleet in fleets)


def _cheapest_by(fitting: Sequence[Fleet], *keys: str) -> list[Fleet]:
    """Return the cheapest fleet for each combination of the settings `keys`, such as the mode.

    Without prices it is the one with the fewest devices. Of equals, a verified fleet is chosen, and
    then the one with the most headroom.
    """
    is_priced = _are_priced(fitting)

    def expense(fleet: Fleet) -> tuple[float, bool, float]:
        figures = fleet.figures
        amount = figures["cost_per_hour"] if is_priced else figures["gpus"]
        is_predicted = figures["label"] != "verified"
        return round(amount or math.inf, 9), is_predicted, -(figures["headroom_pct"] or 0)

    rivals = defaultdict(list)
    for fleet in fitting:
        rivals[tuple(fleet.settings.get(key) for key in keys)].append(fleet)
    return [min(alike, key=expense) for alike in rivals.values()]


def _is_undercut(best: Fleet, fleets: Sequence[Fleet]) -> bool:
    """Tell whether another fleet is known to need fewer devices of the same type than `best`.

    Only fleets that have an upper bound in place of an exact count are checked.
    """
    return any(
        (fleet.figures["gpus_at_most"] or math.inf) < (best.figures["gpus"] or 0)
        for fleet in fleets
        if fleet.settings["device"] == best.settings["device"]
    )
