"""Turns an imported table into entries. Each row is a point, or the trials of one arm's fault."""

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
    FAULT_COLUMNS,
    FIGURES,
    LATENCIES,
    POINT_COLUMNS,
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
_UNCOUNTED_VERDICTS = {
    "node_fault": "a canary on another device was harmed too",
    "inconclusive": "the imported table does not count it as conclusive",
    "not_applicable": "the imported table has no trial of it",
}

LOADS = ("load", "concurrency", "concurrency_per_tenant", "request_rate_per_s")
# Our arrival patterns, and those that only AIPerf has.
_ARRIVALS = (*get_args(Arrival), "constant", "gamma", "user_centric")
# The audit derives these flags from a table's other columns.
_RECOMPUTED_FLAGS = ("cache_hits", "low_overlap", "few_requests", "mean_of_percentiles")
_MAIN_FIGURES = (*THROUGHPUTS, *LATENCIES)

# In `results.points`, input_tokens and output_tokens are totals. As params they are lengths.
_SIGNS_OF_TOTALS = {"pointid", "windowtokens", "cachedtokens", "isl", "osl"}
_LENGTHS = {"input_tokens": "isl", "output_tokens": "osl"}
# The scripts that write this column average their tenants' percentiles.
_SIGN_OF_MEANS = "summedtpspergpu"


def read_table(sheet: Sheet, given: Mapping[str, Any]) -> Source:
    """Return a table's entries. `given` has values, by our names, for columns that it lacks."""
    names = names_in(sheet)
    is_fault_table = "fault" in names
    valid = FAULT_COLUMNS if is_fault_table else POINT_COLUMNS
    names = _resolve_token_columns({k: v for k, v in names.items() if k in valid}, sheet)
    _require_columns(sheet, {*names, *given}, is_fault_table)
    assumed = {_LENGTHS.get(name, name): value for name, value in given.items()}
    if _SIGN_OF_MEANS in map(bare_name, sheet.columns):
        assumed = {"percentiles": "mean_of_tenants"} | assumed
    rows = list(_in_one_spelling(read_cells(sheet, names, assumed)))

    has_gpu_column = any("gpu" in bare_name(column) for column in sheet.columns)
    kind = device_kind_among(map(_mode, rows)) or ("gpu" if has_gpu_column else None)
    entries = [
        Entry(row.line.number, row.line.cells, run_facts(row, kind, {}), trials=_stated_trials(row))
        if is_fault_table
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


def run_facts(row: Cells, device_kind: str | None, more_settings: Row) -> RunFacts:
    """Return the description of a row's run. `device_kind` applies if the row states none."""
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


def stated_level(cells: Cells) -> Row:
    """Return a row's arrival pattern, load and concurrency, and refuse any contradiction."""
    concurrency, rate, load = _concurrency(cells), *map(cells.get, ("request_rate_per_s", "load"))
    arrival = cells.choice("arrival", _ARRIVALS) or ("poisson" if rate else "closed")
    if concurrency and rate:
        raise cells.error("it has both a concurrency and a request rate; a point has one of them")
    stated_load = concurrency if arrival == "closed" else rate
    if not (stated_load or load):
        needed = "concurrency" if arrival == "closed" else "request_rate_per_s"
        raise cells.error(f"it has no load: give {needed}")
    if stated_load and load and stated_load != load:
        raise cells.error(f"its load is given as both {load:g} and {stated_load:g}")
    load = float(stated_load or load)
    if arrival == "closed" and not load.is_integer():
        raise cells.error(f"a load of {load:g} is a request rate, and needs the column arrival")
    in_flight = int(load) if arrival == "closed" else None
    return {"arrival": arrival, "load": load, "concurrency": in_flight}


def _stated_trials(cells: Cells) -> list[Trial]:
    """Return the fault trials that a row counts. Their numbers are arbitrary."""
    if not (fault := cells.choice("fault", FAULTS)):
        raise cells.error("it names no fault")
    case = {"fault": fault, "victim": cells.choice("victim", VICTIM_KINDS) or "loop"}
    verdicts = _verdicts(cells)
    return [
        Trial(
            case
            | {"trial": number, "verdict": verdict, "reason": _UNCOUNTED_VERDICTS.get(verdict)},
            _neighbours(cells, verdict, is_first=number == 1),
        )
        for number, verdict in enumerate(verdicts, start=1)
    ]


def _verdicts(cells: Cells) -> list[str]:
    """Return one verdict for each trial that the row counts, the worst first."""
    trials, survived = cells.get("trials"), cells.get("survived_trials")
    if trials is None or survived is None:
        raise cells.error("a fault needs the counts trials and survived_trials")
    node_faults, conclusive = cells.get("node_fault_trials") or 0, cells.get("conclusive_trials")
    if (canaries := cells.get("canary_healthy_trials")) is not None and survived <= trials:
        # The table does not say in which trials a canary was harmed. They are taken to be trials
        # in which the victim was harmed too, as far as there are any.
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
    stated = cells.choice("verdict", (*_VERDICTS, *_UNCOUNTED_VERDICTS)) or verdicts[0]
    if verdicts[0] == "survived" and stated == "isolated" and cells.get("isolated_trials") is None:
        return [stated if each == "survived" else each for each in verdicts]
    if verdicts[0] == "survived" and stated in ("disturbed", "slowed"):
        return [stated, *verdicts[1:]]
    if stated != verdicts[0]:
        raise cells.error(f"its verdict is {stated}, but its counts say {verdicts[0]}")
    return verdicts


def _neighbours(cells: Cells, verdict: str, is_first: bool) -> list[Row]:
    """Return a trial's rows of `fault_neighbours`: the victim, and the canary if there was one."""
    if verdict in _UNCOUNTED_VERDICTS:
        return []
    effect = {"fatal": "died", "survived": None, "isolated": "unharmed"}.get(verdict, verdict)
    victim = {"neighbour": "victim", "role": "victim", "survived": verdict != "fatal"}
    victim["effect"] = effect
    if verdict == "fatal":
        victim |= {name: cells.get(name) for name in ("error", "error_code")}
    elif is_first:
        # The table gives the longest stall of all trials, so only one trial gets it.
        victim["longest_stall_ms"] = cells.get("longest_stall_ms")
    canary = {"neighbour": "canary", "role": "canary", "survived": True}
    return [victim, canary] if cells.get("canary_healthy_trials") is not None else [victim]


def _stated_point(cells: Cells) -> Row:
    """Return the row of `points` that a table's row states."""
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


def _concurrency(cells: Cells) -> int | None:
    """Return the whole device's concurrency, which a row may give per tenant."""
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
    """Return the row's flags, so that a point that was excluded at its origin stays excluded."""
    flags: dict[str, str] = (cells.get("flags") or {}) | (cells.get("flag_reasons") or {})
    if cells.get("verified") is False and cells.get("origin") in (None, "measured"):
        flags["mode_not_proven"] = "the mode was not proven in force where it was measured"
    if "tokens_per_s" in (cells.get("barred") or ()):
        audited = cells.get("audit_flags") or {"barred": "so the imported table says"}
        flags |= {
            name: why for name, why in audited.items() if name not in (*flags, *_RECOMPUTED_FLAGS)
        }
    if cells.get("rankable") is False and not flags:
        flags["not_rankable"] = "so the imported table says"
    return flags


def _in_one_spelling(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Give all spellings of one name, such as `MPS` and `mps`, the form that comes first."""
    first: dict[tuple[str, str], str] = {}
    for row in rows:
        spelled = {
            name: first.setdefault((name, canonical(normalize("NFKC", text)).rstrip(".")), text)
            for name in ("arm", "mode", "model", "dataset", "device")
            if (text := row.get(name))
        }
        yield replace(row, values={**row.values, **spelled})


def _resolve_token_columns(names: dict[str, str], sheet: Sheet) -> dict[str, str]:
    """Rename `input_tokens` and `output_tokens` as either request lengths or a point's totals."""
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


def _require_columns(sheet: Sheet, present: set[str], is_fault_table: bool) -> None:
    needs: list[Sequence[str]] = [("arm", "mode")]
    needs += [("trials",), ("survived_trials",)] if is_fault_table else [LOADS, _MAIN_FIGURES]
    if lacking := [" or ".join(each) for each in needs if present.isdisjoint(each)]:
        what = "faults, one row a fault of an arm" if is_fault_table else "points, one row a point"
        raise InputError(
            f"{sheet.source} is not a table of {what}. It has no column {'; and no '.join(lacking)}"
            f". Its columns are {', '.join(sheet.columns):.400}"
        )


def _mode(row: Cells) -> str:
    if not (name := row.get("mode") or row.get("arm")):
        raise row.error("it names no arm")
    return mode_of(name)


def _point_entry(row: Cells, device_kind: str | None) -> Entry:
    point = _stated_point(row)
    settings = {
        "gpus": row.get("gpus"),
        "percentiles": row.choice("percentiles", ("pooled", "mean_of_tenants")),
        "arrival": None if point["arrival"] == "closed" else point["arrival"],
    }
    return Entry(row.line.number, row.line.cells, run_facts(row, device_kind, settings), point)


def _require_distinct(entries: Sequence[Entry], source: str, unused: Sequence[str]) -> None:
    """Refuse two rows for the same point or fault, and name the unread columns that differ."""
    first_of: dict[UUID, Entry] = {}
    for entry in entries:
        if (first := first_of.setdefault(entry.key(UUID(int=0)), entry)) is not entry:
            differing = [name for name in unused if first.cells[name] != entry.cells[name]]
            hint = f" They differ in {', '.join(differing[:4])}, which cotenant does not read."
            raise InputError(
                f"{source}: lines {first.line} and {entry.line} are both {entry.what}."
                f"{hint * bool(differing)} Tell them apart with a column arm, round, trial, "
                "device, suite, execution, model or dataset"
            )
