"""Turns a tidy table into entries: one row a point, or one row a fault of an arm.

The point that a row of a table states.

The trials that a row of a fault table counts. Their numbers are arbitrary.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args
from unicodedata import normalize
from uuid import UUID

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import Sheet, bare_name, column_key
from cotenant.common.validation import canonical
from cotenant.config.faults import FAULTS, VICTIM_KINDS
from cotenant.config.levels import Arrival
from cotenant.exchange.entries import UNNAMED_DEVICE, Entry, Row, RunFacts, Source, Trial
from cotenant.exchange.importers.columns import (
    ASSUMED_GPU,
    FIGURES,
    LATENCIES,
    OF_A_FAULT,
    OF_A_POINT,
    THROUGHPUTS,
    VERSIONS,
    WORST_TAILS,
    Cells,
    device_kind_among,
    mode_of,
    names_in,
    read_cells,
)
from cotenant.exchange.tools.results import endpoint_name

_VERDICTS = ("fatal", "disturbed", "slowed", "survived", "isolated")
_SAYS_NOTHING = {
    "node_fault": "a canary on another device was harmed too",
    "inconclusive": "the imported table does not count it as conclusive",
    "not_applicable": "the imported table has no trial of it",
}


def stated_trials(cells: Cells) -> list[Trial]:
    if not (fault := cells.choice("fault", FAULTS)):
        raise cells.error("it names no fault")
    case = {"fault": fault, "victim": cells.choice("victim", VICTIM_KINDS) or "loop"}
    verdicts = _verdicts(cells)
    return [
        Trial(
            case | {"trial": number, "verdict": verdict, "reason": _SAYS_NOTHING.get(verdict)},
            _neighbours(cells, verdict, is_first=number == 1),
        )
        for number, verdict in enumerate(verdicts, start=1)
    ]


def _verdicts(cells: Cells) -> list[str]:
    """The worst first."""
    trials, survived = cells.get("trials"), cells.get("survived_trials")
    if trials is None or survived is None:
        raise cells.error("a fault needs the counts trials and survived_trials")
    node_faults, conclusive = cells.get("node_fault_trials") or 0, cells.get("conclusive_trials")
    if (canaries := cells.get("canary_healthy_trials")) is not None and survived <= trials:
        # Which trials those were is not told. What harmed a canary harmed the victim, if anything.
        node_faults = trials - canaries
        survived = min(survived, canaries)
    if conclusive is None:
        conclusive = trials - node_faults
    isolated = cells.get("isolated_trials") or 0
    counts = Counter(
        fatal=conclusive - survived,
        survived=survived - isolated,
        isolated=isolated,
        node_fault=node_faults,
        inconclusive=trials - conclusive - node_faults,
    )
    if min(counts.values()) < 0:
        raise cells.error(f"its counts do not fit into {trials} trials")
    verdicts = list(counts.elements()) or ["not_applicable"]
    stated = cells.choice("verdict", (*_VERDICTS, *_SAYS_NOTHING)) or verdicts[0]
    if verdicts[0] == "survived" and stated == "isolated" and cells.get("isolated_trials") is None:
        return [stated if each == "survived" else each for each in verdicts]
    if verdicts[0] == "survived" and stated in ("disturbed", "slowed"):
        return [stated, *verdicts[1:]]
    if stated != verdicts[0]:
        raise cells.error(f"its verdict is {stated}, but its counts say {verdicts[0]}")
    return verdicts


def _neighbours(cells: Cells, verdict: str, is_first: bool) -> list[Row]:
    if verdict in _SAYS_NOTHING:
        return []
    effect = {"fatal": "died", "survived": None, "isolated": "unharmed"}.get(verdict, verdict)
    victim = {"neighbour": "victim", "role": "victim", "survived": verdict != "fatal"}
    victim["effect"] = effect
    if verdict == "fatal":
        victim |= {name: cells.get(name) for name in ("error", "error_code")}
    elif is_first:
        # The longest of all trials, so it is known of one alone.
        victim["longest_stall_ms"] = cells.get("longest_stall_ms")
    canary = {"neighbour": "canary", "role": "canary", "survived": True}
    return [victim, canary] if cells.get("canary_healthy_trials") is not None else [victim]


LOADS = ("load", "concurrency", "concurrency_per_tenant", "request_rate_per_s")
# Ours, and those that only AIPerf has.
_ARRIVALS = (*get_args(Arrival), "constant", "gamma", "user_centric")
# The audit finds these by itself, in a table's other columns.
_FOUND_AGAIN = ("cache_hits", "low_overlap", "few_requests", "mean_of_percentiles")
MAIN_FIGURES = (*THROUGHPUTS, *LATENCIES)


def stated_point(cells: Cells) -> Row:
    if cells.get("trials") == 0:
        raise cells.error("a point is the mean of at least 1 trial")
    overlap_pct, fraction = cells.get("overlap_pct"), cells.get("overlap_fraction")
    if overlap_pct is None and fraction is not None:
        overlap_pct = 100 * fraction
    return {
        **{name: cells.get(name) for name in (*FIGURES, "slo_met", "energy_method", "gpu_uuid")},
        **stated_level(cells),
        "device": cells.get("device") or UNNAMED_DEVICE,
        "trial": cells.get("trial") or 1,
        "input_tokens": cells.get("total_input_tokens"),
        "output_tokens": cells.get("total_output_tokens"),
        "overlap_pct": overlap_pct,
        "stated_trials": cells.get("trials"),
        "stated_cache_hit_pct": cells.get("cache_hit_pct"),
        **{f"stated_{name}": cells.get(name) for name in WORST_TAILS},
        "flags": _flags(cells),
    }


def stated_level(cells: Cells) -> Row:
    concurrency, rate, load = _concurrency(cells), *map(cells.get, ("request_rate_per_s", "load"))
    arrival = cells.choice("arrival", _ARRIVALS) or ("poisson" if rate else "closed")
    if concurrency and rate:
        raise cells.error("it has both a concurrency and a request rate; a point has one of them")
    own = concurrency if arrival == "closed" else rate
    if not (own or load):
        needed = "concurrency" if arrival == "closed" else "request_rate_per_s"
        raise cells.error(f"it has no load: give {needed}")
    if own and load and own != load:
        raise cells.error(f"its load is given as both {load:g} and {own:g}")
    load = float(own or load)
    if arrival == "closed" and not load.is_integer():
        raise cells.error(f"a load of {load:g} is a request rate, and needs the column arrival")
    in_flight = int(load) if arrival == "closed" else None
    return {"arrival": arrival, "load": load, "concurrency": in_flight}


def _concurrency(cells: Cells) -> int | None:
    total: int | None = cells.get("concurrency")
    each, tenants = cells.get("concurrency_per_tenant"), cells.get("tenants")
    if each and not (tenants or total):
        raise cells.error("it has a concurrency for each tenant, but not the number of tenants")
    if not (each and tenants):
        return total
    if total not in (None, each * tenants):
        raise cells.error(f"{tenants} tenants with {each} requests each do not make {total}")
    return int(each * tenants)


def _flags(cells: Cells) -> dict[str, str]:
    """What was unfit to rank where it was measured stays so."""
    flags: dict[str, str] = (cells.get("flags") or {}) | (cells.get("flag_reasons") or {})
    if cells.get("verified") is False and cells.get("origin") in (None, "measured"):
        flags["mode_not_proven"] = "the mode was not proven in force where it was measured"
    if "tokens_per_s" in (cells.get("barred") or ()):
        audited = cells.get("audit_flags") or {"barred": "so the imported table says"}
        flags |= {name: why for name, why in audited.items() if name not in (*flags, *_FOUND_AGAIN)}
    if cells.get("rankable") is False and not flags:
        flags["not_rankable"] = "so the imported table says"
    return flags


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
    if _SIGN_OF_MEANS in map(bare_name, sheet.columns):
        assumed = {"percentiles": "mean_of_tenants"} | assumed
    rows = list(_in_one_spelling(read_cells(sheet, names, assumed)))

    has_gpu_column = any("gpu" in bare_name(column) for column in sheet.columns)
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
    are_totals = bool(_SIGNS_OF_TOTALS.intersection(map(bare_name, sheet.columns)))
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
