"""The demand to size for: models with their traffic and SLOs, and the reader of a demand table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import column_key
from cotenant.common.tables.table import InputFile, Table
from cotenant.common.validation import Model
from cotenant.config.params import Goal

MAX_ROWS = 10_000
_TEXTS = {"name": ("service", "label"), "model": ("workload",)}
_NUMBERS = {
    "count": ("models", "copies", "instances", "quantity", "number_of_models"),
    "rate": ("rps", "qps", "rate_rps", "rate_per_s", "request_rate", "request_rate_per_s",
             "requests_per_s", "rate_per_model", "rate_per_model_rps"),
    "concurrency": ("requests_in_flight", "concurrency_per_model"),
    "burstiness": (),
    "input_tokens": ("prompt_tokens", "isl"),
    "output_tokens": ("completion_tokens", "osl"),
    "slo_ttft_ms": ("ttft_ms", "ttft_max_ms"),
    "slo_ttft_s": ("ttft_s", "ttft_max_s"),
    "slo_itl_ms": ("itl_ms", "itl_max_ms"),
    "slo_percentile": ("percentile",),
}  # fmt: skip
# Ignoring a column with one of these words would size the fleet for less than the user meant.
_SIZING_WORDS = {"ttft", "itl", "tpot", "tokens", "replicas"}


class Work(NamedTuple):
    """The requests that a server gets: their model, lengths and arrivals. None means not stated."""

    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    # The gamma shape of the gaps between requests: 1 is Poisson. None means a closed loop.
    burstiness: float | None

    @property
    def is_closed(self) -> bool:
        return self.burstiness is None

    def load_in_words(self, load: float) -> str:
        """Return a load with its unit, such as `8 in flight` or `3 requests/s`."""
        return f"{load:.3g} {'in flight' if self.is_closed else 'requests/s'}"


class Demand(Model):
    """The traffic and SLO to size for: `count` models, each with servers and a load of its own."""

    name: str = Field(default="", max_length=200)
    model: str = Field(default="", max_length=200)
    count: int = Field(default=1, ge=1, le=1_000_000)
    rate: float | None = Field(default=None, ge=1e-6, le=1e7)
    concurrency: int | None = Field(default=None, ge=1, le=10_000_000)
    burstiness: float = Field(default=1, ge=0.01, le=1)
    input_tokens: int | None = Field(default=None, ge=1, le=1_000_000)
    output_tokens: int | None = Field(default=None, ge=1, le=100_000)
    slo_ttft_ms: float = Field(default=0, ge=0, le=1e7)
    slo_itl_ms: float = Field(default=0, ge=0, le=1e7)
    slo_percentile: float = Field(default=99, ge=50, le=100)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.rate is None) == (self.concurrency is None):
            raise ValueError("give either a rate (requests/s for each model) or a concurrency")
        if self.concurrency and self.burstiness != 1:
            raise ValueError("burstiness needs a rate")
        if not (self.slo_ttft_ms or self.slo_itl_ms):
            raise ValueError("give an SLO: slo_ttft_ms, slo_itl_ms or both")
        return self

    @property
    def load(self) -> float:
        """The load on each model: requests per second, or requests in flight."""
        return self.rate or self.concurrency or 0

    @property
    def work(self) -> Work:
        burstiness = self.burstiness if self.rate else None
        return Work(self.model or None, self.input_tokens, self.output_tokens, burstiness)

    @property
    def goal(self) -> Goal:
        return Goal.from_settings(dict(self))


def read_demands(file: InputFile, defaults: Mapping[str, Any]) -> tuple[list[Demand], list[str]]:
    """Read a table of models with their traffic and SLOs. Return its rows and unused headings.

    `defaults` stand in for the cells that are blank or absent.
    """
    table = Table(file, _TEXTS | _NUMBERS, (), MAX_ROWS)
    if "slo_ttft_s" in table and "slo_ttft_ms" in table:
        raise InputError(f"{file.name}: it limits the TTFT both in s and in ms; keep one")
    for heading in table.ignored:
        if _SIZING_WORDS.intersection(column_key(heading).split("_")):
            raise InputError(
                f"{file.name}: the column {heading!r:.80} may bear on the size, but its meaning is "
                f"not certain. Remove it, or call it one of: {', '.join(_NUMBERS)}"
            )
    columns: dict[str, list[Any]] = {name: table.texts(name) for name in _TEXTS}
    columns |= {name: table.numbers(name, default=math.nan).tolist() for name in _NUMBERS}
    if "slo_ttft_s" in table:
        columns["slo_ttft_ms"] = [1000 * seconds for seconds in columns["slo_ttft_s"]]
    del columns["slo_ttft_s"]
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return [_demand(table, row, cells, defaults) for row, cells in enumerate(rows)], table.ignored


def _demand(table: Table, row: int, cells: dict[str, Any], defaults: Mapping[str, Any]) -> Demand:
    """Return the demand in one table row, with its blank cells filled from `defaults`.

    A row that gives a rate or a concurrency takes the default for neither.
    """
    blank = (name for name, cell in cells.items() if cell == "" or str(cell) == "nan")
    stated = {name: cells[name] for name in cells.keys() - blank}
    has_load = "rate" in stated or "concurrency" in stated
    taken = {k: v for k, v in defaults.items() if not (has_load and k in ("rate", "concurrency"))}
    return Demand.parse(taken | stated, table.place_of(row))
