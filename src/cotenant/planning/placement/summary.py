"""Average the repeats of a placement sweep.

Reports use this module, so it must not import the kernels, which load Numba.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from cotenant.planning.sweep import Outcome, Row

_AXES = ("pods", "mode", "policy")


class Summary(NamedTuple):
    """The averaged results of the repeats of one pod list, mode and policy."""

    # `pods`, `mode`, `policy`, `repeats`, and the first repeat's `seed`.
    settings: Row
    means: Row
    # The standard deviations over the repeats. They are None if there is only one repeat.
    deviations: Row
    curve: list[Row]


def summarise(outcomes: Iterable[Outcome]) -> list[Summary]:
    """Average the repeats of each pod list, mode and policy, in order of first appearance."""
    groups: dict[tuple[str, ...], list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(tuple(outcome.settings[axis] for axis in _AXES), []).append(outcome)
    return [_summary(repeats) for repeats in groups.values()]


def _summary(repeats: Sequence[Outcome]) -> Summary:
    settings = {axis: repeats[0].settings[axis] for axis in _AXES}
    seed = min(repeat.settings["seed"] for repeat in repeats)
    figures = [repeat.figures for repeat in repeats]
    return Summary(
        settings | {"repeats": len(repeats), "seed": seed},
        _means(figures),
        {
            name: stdev(known) if len(known) > 1 else None
            for name, known in _known_values(figures).items()
        },
        [
            {**_means(rows), "arrived_pct": rows[0]["arrived_pct"]}
            for rows in zip(*(repeat.curve for repeat in repeats), strict=True)
        ],
    )


def _means(rows: Sequence[Row]) -> Row:
    return {name: fmean(known) if known else None for name, known in _known_values(rows).items()}


def _known_values(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Return each column's values, leaving out those that are None."""
    return {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}
