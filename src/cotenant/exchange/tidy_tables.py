"""Turns a tidy table into entries: one row a point, or one row a fault of an arm."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize
from uuid import UUID

from cotenant.analysis.sheets import Sheet, column_key, names_a_summary
from cotenant.analysis.tool_results import endpoint_name
from cotenant.errors import InputError
from cotenant.exchange.columns import OF_A_FAULT, OF_A_POINT, VERSIONS, letters, names_in
from cotenant.exchange.entries import Entry, Row, RunFacts, Source
from cotenant.exchange.labels import ASSUMED_GPU, device_kind_among, mode_of
from cotenant.exchange.table_cells import Cells, read_cells
from cotenant.exchange.table_faults import stated_trials
from cotenant.exchange.table_points import LOADS, MAIN_FIGURES, stated_point
from cotenant.spec.validation import canonical

# In `results.points`, input_tokens and output_tokens are totals. As params they are lengths.
_SIGNS_OF_TOTALS = {"pointid", "windowtokens", "cachedtokens", "isl", "osl"}
_LENGTHS = {"input_tokens": "isl", "output_tokens": "osl"}
# The scripts that write this column average their tenants' percentiles.
_SIGN_OF_MEANS = "summedtpspergpu"


def read_table(sheet: Sheet, given: Mapping[str, Any]) -> Source:
    """`given` holds values, under our own names, for columns that the table lacks."""
    names = names_in(sheet)
    is_of_faults = "fault" in names
    valid = OF_A_FAULT if is_of_faults else OF_A_POINT
    names = _with_plain_tokens({k: v for k, v in names.items() if k in valid}, sheet)
    _require_columns(sheet, {*names, *given}, is_of_faults)
    assumed = {_LENGTHS.get(name, name): value for name, value in given.items()}
    if _SIGN_OF_MEANS in map(letters, sheet.columns):
        assumed = {"percentiles": "mean_of_tenants"} | assumed
    rows = list(_in_one_spelling(read_cells(sheet, names, assumed)))

    has_gpu_column = any("gpu" in letters(column) for column in sheet.columns)
    kind = device_kind_among(map(_mode, rows)) or ("gpu" if has_gpu_column else None)
    entries = [
        Entry(row.line.number, row.line.cells, run_facts(row, kind, {}), trials=stated_trials(row))
        if is_of_faults
        else _point_entry(row, kind)
        for row in rows
    ]
    unused = [column for column in sheet.columns if column not in names.values()]
    _require_distinct(entries, sheet.source, unused)
    is_assumed = not kind and not all(row.get("device_kind") for row in rows)
    return Source(
        sheet.source,
        "table",
        entries,
        options={"given": dict(given), "separator": sheet.separator},
        unused_columns=unused,
        notes=[ASSUMED_GPU] * is_assumed,
    )


def _in_one_spelling(rows: Iterable[Cells]) -> Iterator[Cells]:
    """`MPS` and `mps` are one arm, spelled as it is at first."""
    first: dict[tuple[str, str], str] = {}
    for row in rows:
        spelled = {
            name: first.setdefault((name, canonical(normalize("NFKC", text)).rstrip(".")), text)
            for name in ("arm", "mode", "model", "dataset", "device")
            if (text := row.get(name))
        }
        yield replace(row, values={**row.values, **spelled})


def _with_plain_tokens(names: dict[str, str], sheet: Sheet) -> dict[str, str]:
    are_totals = bool(_SIGNS_OF_TOTALS.intersection(map(letters, sheet.columns)))
    for name, length in _LENGTHS.items():
        if (column := names.pop(name, None)) is None:
            continue
        uses = Counter(line.cells[column] for line in sheet.lines)
        if not are_totals and "requests" in names and len(uses) > max(1, len(sheet.lines) / 2):
            raise InputError(
                f"{sheet.source}: {column} may be each request's length or a point's total; "
                f"name the column {length} or total_{name}"
            )
        names.setdefault(f"total_{name}" if are_totals else length, column)
    return names


def _require_columns(sheet: Sheet, present: set[str], is_of_faults: bool) -> None:
    needs: list[Sequence[str]] = [("arm", "mode")]
    needs += [("trials",), ("survived_trials",)] if is_of_faults else [LOADS, MAIN_FIGURES]
    if lacking := [" or ".join(each) for each in needs if present.isdisjoint(each)]:
        what = "faults, one row a fault of an arm" if is_of_faults else "points, one row a point"
        raise InputError(
            f"{sheet.source} is not a table of {what}. It has no column {'; and no '.join(lacking)}"
            f". Its columns are {', '.join(sheet.columns):.400}"
        )


def _mode(row: Cells) -> str:
    if not (name := row.get("mode") or row.get("arm")):
        raise row.error("it names no arm")
    if names_a_summary(row.get("arm") or name):
        raise row.error("it sums up other rows, and would be ranked as an arm; delete it")
    return mode_of(name)


def _point_entry(row: Cells, device_kind: str | None) -> Entry:
    point = stated_point(row)
    settings = {
        "gpus": row.get("gpus"),
        "percentiles": row.choice("percentiles", ("pooled", "mean_of_tenants")),
        "arrival": None if point["arrival"] == "closed" else point["arrival"],
    }
    return Entry(row.line.number, row.line.cells, run_facts(row, device_kind, settings), point)


def run_facts(row: Cells, device_kind: str | None, more_settings: Row) -> RunFacts:
    settings = {
        "suite": row.get("suite") and column_key(row.get("suite")),
        "execution": row.get("execution") and column_key(row.get("execution")),
        "model": row.get("model"),
        "dataset": row.get("dataset"),
        "endpoint": endpoint_name(row.get("endpoint")),
        "streaming": False if row.get("streaming") is False else None,
        **{name: row.get(length) for name, length in _LENGTHS.items()},
        **more_settings,
    }
    origin = row.choice("origin", ("measured", "imported", "simulated"))
    return RunFacts(
        arm=row.get("arm") or row.get("mode"),
        mode=_mode(row),
        round=row.get("round") or 1,
        origin="simulated" if origin == "simulated" else "imported",
        device_kind=row.choice("device_kind", ("gpu", "cpu")) or device_kind or "gpu",
        tenants=row.get("tenants"),
        settings={name: value for name, value in settings.items() if value is not None},
        versions={name: row.get(name) for name in VERSIONS if row.get(name)},
    )


def _require_distinct(entries: Sequence[Entry], source: str, unused: Sequence[str]) -> None:
    first_of: dict[UUID, Entry] = {}
    for entry in entries:
        if (first := first_of.setdefault(entry.key(UUID(int=0)), entry)) is not entry:
            apart = [name for name in unused if first.cells[name] != entry.cells[name]]
            hint = f" They differ in {', '.join(apart[:4])}, which cotenant does not read."
            raise InputError(
                f"{source}: lines {first.line} and {entry.line} are both {entry.what}."
                f"{hint * bool(apart)} Tell them apart with a column arm, round, trial, device, "
                "suite, execution, model or dataset"
            )
