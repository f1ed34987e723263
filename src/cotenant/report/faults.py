"""The mode x fault matrix of a study or a run."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cotenant.plain_text import printable
from cotenant.report.formats import Format, print_table

# A row of the view `faults`, added up over a study's rounds.
Cell = Mapping[str, Any]


def print_faults(cells: Sequence[Cell], form: Format) -> None:
    """Standard output holds one table for programs, so they are pointed to the view."""
    if not cells:
        return
    if form is not Format.TABLE:
        print("- The fault trials are in the view results.faults.", file=sys.stderr)
        return
    if tried := [cell for cell in cells if cell["trials"]]:
        kind = tried[0]["device_kind"].upper()
        print(f"\n{kind} faults, {tried[0]['origin']}: what became of the offender's neighbours\n")
        columns = [
            "fault",
            "victim",
            "mode",
            "verdict",
            "survived",
            "slowdown",
            "stall ms",
            "back in s",
        ]
        print_table(columns, [_row(cell) for cell in tried], decimals=1)
        print("\n- Survived counts conclusive trials. Each figure is that of the worst trial.")
    for note in dict.fromkeys(_note(cell) for cell in cells if cell["reason"]):
        print(printable(f"- {note}."))


def _row(cell: Cell) -> list[object]:
    stall_ms = cell["longest_stall_ms"]
    return [
        *(cell[name] for name in ("fault", "victim", "arm", "verdict")),
        f"{cell['survived_trials']}/{cell['conclusive_trials']}",
        cell["worst_slowdown"],
        stall_ms and round(stall_ms),
        cell["longest_recovery_s"] or None,
    ]


def _note(cell: Cell) -> str:
    if not cell["trials"]:
        return f"{cell['fault']} does not apply to {cell['arm']}: {cell['reason']}"
    return f"Not all trials of {cell['fault']} count in {cell['arm']}: {cell['reason']}"
