"""Maps the columns of an imported table to our names, and checks the value in each cell.

A table may use the column names of the `results` views, or other people's names for them. This
module also infers the mode and the kind of device of results that do not state them.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import (
    Line,
    Numbers,
    Sheet,
    bare_name,
    column_key,
    columns_in_other_units,
    has_units,
    heading_and_unit,
    is_blank,
)
from cotenant.common.validation import match_name
from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Mode

THROUGHPUTS = ("tokens_per_s", "tokens_per_s_summed", "tokens_per_s_span")
LATENCIES = tuple(f"{name}_p{rank}_ms" for name in ("ttft", "itl", "latency") for rank in (50, 99))
WORST_TAILS = ("worst_ttft_p99_ms", "worst_itl_p99_ms")
FAULT_COUNTS = (
    "conclusive_trials",
    "survived_trials",
    "isolated_trials",
    "node_fault_trials",
    "canary_healthy_trials",
)
VERSIONS = ("gpu_product", "gpu_driver", "date")
_COMMON_COLUMNS = {"arm", "mode", "round", "origin", "device_kind", "tenants", "trials", *VERSIONS}
_COMMON_COLUMNS |= {"suite", "execution", "model", "isl", "osl", "dataset", "endpoint", "streaming"}
FAULT_COLUMNS = {*_COMMON_COLUMNS, *FAULT_COUNTS, "fault", "victim", "verdict"}
FAULT_COLUMNS |= {"longest_stall_ms", "error", "error_code"}

_ALIASES = {
    "arm": "packing",
    "model": "model_name model_id",
    "dataset": "dataset_name dataset_path input_file",
    "endpoint": "endpoint_type",
    "streaming": "stream",
    "isl": "input_len input_length prompt_len prompt_length random_input_len input_sequence_length",
    "osl": "output_len output_length random_output_len output_sequence_length",
    "tenants": "instances_per_gpu models_per_gpu tenants_per_gpu tenants_per_device",
    "concurrency": "concurrency_per_gpu concurrency_per_device",
    "concurrency_per_tenant": "concurrency_per_instance concurrency_per_model",
    "request_rate_per_s": "request_rate",
    "tokens_per_s": "window_tps_per_gpu tokens_per_second tokens_per_sec",
    "tokens_per_s_summed": "summed_tps_per_gpu",
    # The HAMi study's "common window" runs from the first start to the last finish.
    "tokens_per_s_span": "common_window_tps_per_gpu",
    "itl_p50_ms": "tpot_p50_ms",
    "itl_p99_ms": "tpot_p99_ms",
    "latency_p50_ms": "e2e_p50_ms",
    "latency_p99_ms": "e2e_p99_ms",
    "requests": "successful_requests",
    "cache_hit_pct": "prefix_cache_read_pct",
    "gpu_driver": "driver",
    "date": "date_utc",
    "survived_trials": "victim_healthy_trials",
    "longest_stall_ms": "victim_max_gap_ms",
    "error": "victim_error",
    "error_code": "victim_error_code",
}

# Other people's names for arms that are plainly one of our modes.
MODE_OF_ARM: Mapping[str, str] = {
    "native_single": "exclusive",
    "hami_50": "hami",
    "hami_unlimited": "hami",
    "mps_v2": "mps",
    "mps_v3_shared": "mps_v3",
    "mps_v3_static": "mps_v3",
    "kai_gpu_fractioning": "fractions",
}

_MAX_TEXT_LENGTH = 200
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)

ASSUMED_GPU = "nothing says on what it ran, so it is labelled gpu; if not, give --device-kind cpu"


class _Amount(NamedTuple):
    """The range and the unit of a numeric column."""

    least: float = 0
    most: float = 1e12
    whole: bool = False
    # A cell or a heading in another unit is converted to this one.
    unit: str = ""


_COUNT = _Amount(most=2**31 - 1, whole=True)
_ORDINAL = _Amount(1, 100_000, whole=True)
_TRIALS = _Amount(0, 1000, whole=True)
_TOKENS = _Amount(whole=True, unit="tokens")
_PERCENT = _Amount(most=100, unit="%")
_MILLISECONDS = _Amount(unit="ms")
# The metrics that are stored under the same names in `points`.
FIGURES = {
    **dict.fromkeys((*THROUGHPUTS, "goodput_tokens_per_s"), _Amount(unit="tokens/s")),
    "window_tokens": _Amount(unit="tokens"),
    **dict.fromkeys((*LATENCIES, "start_spread_ms", "send_lag_p99_ms"), _MILLISECONDS),
    **dict.fromkeys(("requests", "failed_requests"), _COUNT),
    "energy_j": _Amount(unit="J"),
    "power_mean_w": _Amount(unit="W"),
    "joules_per_token": _Amount(unit="J/token"),
    **dict.fromkeys(("overlap_pct", "slo_attainment_pct", "energy_coverage_pct"), _PERCENT),
    "cached_tokens": _TOKENS,
    "generator_busy_pct": _Amount(unit="%"),
    "edge_error_pct": _Amount(-100, unit="%"),
    "fairness": _Amount(most=1.000001),
}
AMOUNTS = {
    **FIGURES,
    **dict.fromkeys(("round", "trial", "tenants", "gpus"), _ORDINAL),
    **dict.fromkeys(("concurrency", "concurrency_per_tenant"), _ORDINAL),
    "load": _Amount(1e-9, 1e6),
    "request_rate_per_s": _Amount(1e-9, 1e6, unit="req/s"),
    **dict.fromkeys(("input_tokens", "output_tokens", "isl", "osl"), _TOKENS),
    **dict.fromkeys(("total_input_tokens", "total_output_tokens"), _TOKENS),
    **dict.fromkeys(("trials", *FAULT_COUNTS), _TRIALS),
    "cache_hit_pct": _PERCENT,
    "overlap_fraction": _Amount(most=1, unit="fraction"),
    **dict.fromkeys(("longest_stall_ms", *WORST_TAILS), _MILLISECONDS),
    "error_code": _COUNT,
}
POINT_COLUMNS = {
    *_COMMON_COLUMNS,
    *(AMOUNTS.keys() - FAULT_COLUMNS),
    "arrival",
    "device",
    "percentiles",
}
POINT_COLUMNS |= {"flags", "flag_reasons", "verified", "slo_met", "energy_method", "gpu_uuid"}
POINT_COLUMNS |= {"rankable", "audit_flags", "barred"}
_OUR_NAME_OF = {name: name for name in POINT_COLUMNS | FAULT_COLUMNS}
_OUR_NAME_OF |= {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_BY_BARE_NAME = {name.replace("_", ""): ours for name, ours in _OUR_NAME_OF.items()}
KNOWN = frozenset(_OUR_NAME_OF)
_UNITS = {
    key: (name, AMOUNTS[name].unit) for key, name in sorted(_OUR_NAME_OF.items()) if name in AMOUNTS
}


def _is_known(column: str) -> bool:
    """Tell whether a heading is exactly one of the known names, including its unit."""
    return bare_name(column) in _BY_BARE_NAME


def _our_names(columns: Iterable[str], source: str) -> dict[str, str]:
    """Return the table's heading for each of our names that it spells exactly."""
    return _without_duplicates(
        ((_BY_BARE_NAME[bare_name(each)], each) for each in columns if _is_known(each)), source
    )


def names_in(sheet: Sheet) -> dict[str, str]:
    """Return the table's heading for each of our names, even if it has another unit or none."""
    columns = [column for column in sheet.columns if column not in sheet.skipped]
    exact = _our_names(columns, sheet.source)
    alike = columns_in_other_units((each for each in columns if not _is_known(each)), _UNITS)
    converted = (
        (name, column)
        for name, found in alike.items()
        for column, unit in found
        if name not in exact and (unit or has_units(line.cells[column] for line in sheet.lines))
    )
    return exact | _without_duplicates(converted, sheet.source)


def _without_duplicates(pairs: Iterable[tuple[str, str]], source: str) -> dict[str, str]:
    """Return the (our name, heading) pairs as a mapping, and refuse two headings for one name."""
    found: dict[str, str] = {}
    for ours, column in pairs:
        if found.setdefault(ours, column) != column:
            raise InputError(f"{source}: both {found[ours]!r} and {column!r} give {ours}; keep one")
    return found


@dataclass(frozen=True)
class Cells:
    """One row of a table, with its values parsed and keyed by our column names."""

    source: str
    line: Line
    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def error(self, problem: str) -> InputError:
        """Return the error for a problem with this row, which names the file and line."""
        line = f", line {self.line.number}" if self.line.number else ""
        return InputError(f"{self.source}{line}: {problem}")

    def choice(self, name: str, valid: Collection[str]) -> str | None:
        """Return the `valid` name that a cell spells, or None if it is blank."""
        try:
            return match_name(name, column_key(self.get(name)), valid) if self.get(name) else None
        except InputError as error:
            raise self.error(str(error)) from None


def read_cells(sheet: Sheet, names: Mapping[str, str], given: Mapping[str, Any]) -> Iterator[Cells]:
    """Yield each row's checked values. `given` supplies those that a row lacks or leaves blank."""
    numeric = [column for name, column in names.items() if name in AMOUNTS]
    numbers = Numbers(
        (line.cells[column] for line in sheet.lines for column in numeric), sheet.separator
    )
    heading_units = {each: heading_and_unit(each)[1] for each in numeric if not _is_known(each)}
    for line in sheet.lines:
        values = dict(given)
        for name, column in names.items():
            if is_blank(cell := line.cells[column]):
                continue
            try:
                values[name] = read_value(name, cell, numbers, heading_units.get(column))
            except ValueError as error:
                where = f"{sheet.source}, line {line.number}"
                raise InputError(f"{where}: {column} cannot be {cell!r:.80}: {error}") from None
        yield Cells(sheet.source, line, values)


def read_value(name: str, cell: str, numbers: Numbers, heading_unit: str | None = None) -> Any:
    """Return a cell's value for one of our columns. Raises ValueError, with the cause."""
    if amount := AMOUNTS.get(name):
        return _within(numbers.read(cell, amount.unit, heading_unit), amount)
    if name in ("verified", "slo_met", "rankable", "streaming"):
        if cell.lower() not in _BOOLEANS:
            raise ValueError("it must be true or false")
        return _BOOLEANS[cell.lower()]
    if name in ("flags", "flag_reasons", "audit_flags", "barred"):
        return _parse_flags(cell)
    if len(cell) > _MAX_TEXT_LENGTH:
        raise ValueError(f"it is longer than {_MAX_TEXT_LENGTH} characters")
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", cell).split())


def _within(value: float, amount: _Amount) -> float:
    if not amount.least <= value <= amount.most:
        raise ValueError(f"it must be from {amount.least:g} to {amount.most:g}")
    if amount.whole and not value.is_integer():
        raise ValueError("it must be a whole number")
    return int(value) if amount.whole else value


def _parse_flags(cell: str) -> dict[str, str]:
    """Return each flag with its reason, from a JSON object or from any kind of list of names."""
    if re.match(r'\{\s*"[^"]*"\s*:', cell):
        if "\\u0000" in cell:
            raise ValueError("it holds a NUL character")
        return {flag: str(reason) for flag, reason in json.loads(cell).items()}
    return dict.fromkeys(re.findall(r"\w+", cell), "so the imported table says")


def mode_of(name: str) -> str:
    """Return our mode that an arm's name clearly means, or else the name itself."""
    key = column_key(name)
    return key if key in _device_kinds() else MODE_OF_ARM.get(key, name)


def device_kind_among(modes: Iterable[str]) -> str | None:
    """Return the kind of device of the known modes among these, or None unless they agree."""
    kinds = {_device_kinds().get(mode) for mode in modes} - {None}
    return kinds.pop() if len(kinds) == 1 else None


@cache
def _device_kinds() -> dict[str, str]:
    return {mode.name: mode.device_kind for mode in Catalogue().readable(Mode)}
