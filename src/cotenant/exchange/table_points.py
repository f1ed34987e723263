"""The point that a row of a table states."""

from typing import get_args

from cotenant.exchange.columns import FIGURES, LATENCIES, THROUGHPUTS, WORST_TAILS
from cotenant.exchange.entries import UNNAMED_DEVICE, Row
from cotenant.exchange.table_cells import Cells
from cotenant.spec.levels import Arrival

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
