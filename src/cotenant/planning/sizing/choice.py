"""Which way of sharing to take."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cotenant.planning.sweep import Outcome


def with_choices(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Counts of different devices are not compared; their costs are."""
    fitting = [each for each in outcomes if each.figures["verdict"] == "fits"]
    is_priced = all(each.figures["cost_per_hour"] for each in fitting)
    amount = "cost_per_hour" if is_priced else "gpus"
    best = _best_by(fitting, amount, "mode", "device")
    recommended = [
        each
        for each in _best_by(fitting, amount, "device_kind" if is_priced else "device")
        if not _is_undercut(each, outcomes)
    ]
    return [
        each._replace(
            figures={
                **each.figures,
                "best_of_mode": any(each is other for other in best),
                "recommended": any(each is other for other in recommended),
            }
        )
        for each in outcomes
    ]


def _best_by(fitting: Sequence[Outcome], amount: str, *keys: str) -> list[Outcome]:
    rivals = defaultdict(list)
    for each in fitting:
        rivals[tuple(each.settings[key] for key in keys)].append(each)
    return [_cheapest(own, amount) for own in rivals.values()]


def _cheapest(rivals: Sequence[Outcome], amount: str) -> Outcome:
    """Return the way whose safe count costs least; in a tie, the one with the most headroom."""
    return min(rivals, key=lambda each: (each.figures[amount], -each.figures["headroom_pct"]))


def _is_undercut(best: Outcome, outcomes: Sequence[Outcome]) -> bool:
    """By a way whose own need is not known, but is known to be less."""
    return any(
        (each.figures["gpus_at_most"] or math.inf) < best.figures["gpus"]
        for each in outcomes
        if each.settings["device"] == best.settings["device"]
    )
