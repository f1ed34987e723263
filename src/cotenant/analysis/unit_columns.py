"""Finds known columns whose heading has another unit than ours, or leaves the unit to its cells."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cotenant.analysis import units
from cotenant.analysis.sheets import column_key, unit_in_cell


class UnitColumn(NamedTuple):
    heading: str
    # The heading's unit. If it is empty, each cell must have one.
    unit: str


def heading_and_unit(heading: str) -> tuple[str, str]:
    """Return the heading's key without its unit, and the unit, which may be empty."""
    return units.split_heading(column_key(heading), heading.rstrip().endswith((")", "]")))


def columns_in_other_units(
    headings: Iterable[str], spellings: Mapping[str, tuple[str, str]]
) -> dict[str, list[UnitColumn]]:
    """Return the headings that may stand for each of our columns, such as `TTFT (s)` or `ttft`.

    `spellings` gives our name and unit for each known key. Where two keys differ only in their
    unit, the first is taken.
    """
    by_stem: dict[str, list[tuple[str, str]]] = {}
    for key, (name, unit) in spellings.items():
        stem = units.split_heading(key)[0].removesuffix("_milli")
        if unit:
            by_stem.setdefault(stem.replace("_", ""), []).append((name, unit))
    found: dict[str, list[UnitColumn]] = {}
    for heading in headings:
        stem, unit = heading_and_unit(heading)
        for name, wanted in by_stem.get(stem.replace("_", ""), []):
            if not unit or units.converts(unit, wanted):
                found.setdefault(name, []).append(UnitColumn(heading, unit))
                break
    return found


def has_units(cells: Iterable[str]) -> bool:
    """Return whether any cell is a number with a unit."""
    return any(map(unit_in_cell, cells))
