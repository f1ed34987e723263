"""What is stranded in a cluster, in words and in the terminal's tables."""

import sys
from collections.abc import Sequence
from typing import TextIO

from cotenant.planning.stranded.analysis import Stranded
from cotenant.planning.stranded.devices import in_words
from cotenant.planning.sweep import Row
from cotenant.reporting.formats import Format, print_note, print_table

BASIS = "Computed from what pods request, not from what they use; labelled simulated."
_ROWS_SHOWN = 10
_AMOUNTS = ("gpus", "allocated_gpus", "idle_gpus", "unknown_gpus", "stranded_gpus", "unusable_gpus")


def headline(summary: Row) -> str:
    def gpus(key: str) -> str:
        return f"{round(summary[key], 2):g}"

    unknown = f" Of {gpus('unknown_gpus')} it is not known." * bool(summary["unknown_gpus"])
    held = (
        f"Of {_count(summary['gpus'], 'GPU')} on {_count(summary['gpu_nodes'], 'node')}, "
        f"{gpus('allocated_gpus')} are allocated and {gpus('idle_gpus')} idle.{unknown}"
    )
    if summary["stranded_gpus"] is None:
        return f"{held} No pod asks for a GPU, so it cannot be said how many are stranded."
    return (
        f"{held} Of the idle, {gpus('stranded_gpus')} are stranded "
        f"({summary['stranded_pct']:.1f}% of all GPUs) for the cluster's own mix of "
        f"{_count(summary['gpu_pods'], 'GPU pod')}, and {gpus('unusable_gpus')} of those "
        "could take none of them."
    )


def print_stranded(answer: Stranded) -> None:
    print_note(f"{headline(answer.summary)} {BASIS}", sys.stdout, "")
    amounts = [key for key in _AMOUNTS if key != "unknown_gpus" or answer.summary[key]]
    causes = [row for row in answer.causes if row["stranded_gpus"]]
    worst = [row for row in answer.nodes if row["stranded_gpus"] or row["unknown_gpus"]]
    _print_part("Stranded, by cause", ["cause", "stranded_gpus", "pct_of_idle", "meaning"], causes)
    _print_part("By GPU model", ["model", "gpu_nodes", *amounts], answer.models)
    _print_part("The worst nodes", ["node", "mode", *amounts, "main_cause"], worst, _ROWS_SHOWN)
    _print_part("Pending GPU pods", ["pod", "asks", "why"], answer.pending, _ROWS_SHOWN)
    if answer.notes:
        print()
        print_notes(answer.notes, sys.stdout)


def print_before_results(answer: Stranded, form: Format) -> None:
    """For programs, standard output holds the results alone."""
    if form is Format.TABLE:
        print_stranded(answer)
        print()
    else:
        print_note(f"{headline(answer.summary)} {BASIS}", sys.stderr, "")
        print_notes(answer.notes, sys.stderr)


def print_notes(notes: Sequence[Row], file: TextIO) -> None:
    for note in notes:
        print_note(in_words(note), file)


def _print_part(
    title: str, columns: Sequence[str], rows: Sequence[Row], most: int | None = None
) -> None:
    if shown := rows[:most]:
        more = f" ({len(shown)} of {len(rows)}; --format json has all)" * (len(shown) < len(rows))
        print(f"\n{title}{more}\n")
        headings = [name.removesuffix("_gpus").replace("_", " ") for name in columns]
        print_table(headings, [[row[name] for name in columns] for row in shown], decimals=2)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
