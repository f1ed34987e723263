"""The params that say how requests arrive, and how they are divided among tenants."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

from cotenant.spec.fields import WHOLE, as_list, each_once
from cotenant.spec.levels import Arrival
from cotenant.spec.validation import Model, canonical

EQUAL_SPLIT: Literal["equal"] = "equal"
MIN_RATE, MAX_RATE = 0.001, 1024
DEFAULT_BURSTINESS = 0.25


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


def _as_rates(value: object) -> object:
    if isinstance(value, str) and re.search(r"(?<![\d.,])\d+,\d+(?![\d.,])", value):
        raise ValueError(
            f"{value!r:.80} may be one rate or two; write 0.5, or a space after a list's commas"
        )
    return [] if value is None else as_list(value)


def _as_names(value: object) -> object:
    return [] if value is None else as_list(value)


def _as_search(value: object) -> str:
    return "none" if value in (None, False, "") else canonical(value)


_NUMBER = BeforeValidator(_refuse_boolean)
_WEIGHTS = TypeAdapter(list[Annotated[float, Field(ge=1e-6, le=1e6), _NUMBER]])


def parse_split(value: object) -> Literal["equal"] | list[float]:
    if canonical(value) == EQUAL_SPLIT:
        return EQUAL_SPLIT
    try:
        listed = as_list(value.replace(":", " ") if isinstance(value, str) else value)
        weights = _WEIGHTS.validate_python(listed)
    except ValueError:
        weights = []
    if not 1 <= len(weights) <= 32:
        raise ValueError(
            f"expected 'equal', or a weight above 0 for each tenant, as in [3, 1]; "
            f"got {value!r:.80}"
        )
    return weights


# Rounded, so that a level's name gives its very rate back.
_Rate = Annotated[
    float, Field(ge=MIN_RATE, le=MAX_RATE), _NUMBER, AfterValidator(lambda rate: round(rate, 6))
]
Rates = Annotated[
    list[_Rate], Field(max_length=32), BeforeValidator(_as_rates), AfterValidator(each_once)
]
ArrivalName = Annotated[Arrival, BeforeValidator(canonical)]
Burstiness = Annotated[float, Field(ge=0.01, le=1), _NUMBER]
TraceName = Annotated[
    str, Field(max_length=60), BeforeValidator(lambda name: "" if name is None else name)
]
LoadSplit = Annotated[Any, PlainValidator(parse_split)]
Models = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=50)]],
    Field(max_length=32),
    BeforeValidator(_as_names),
]
Search = Annotated[Literal["none", "rate"], BeforeValidator(_as_search)]


class LoadParams(Model):
    arrival: ArrivalName = Field(
        default="closed",
        title="Arrival",
        description="closed keeps a number of requests in flight. poisson, bursty and trace send "
        "on a schedule, however many are waiting.",
    )
    rates: Rates = Field(
        default=[],
        title="Request rates",
        description="Requests per second on the whole device, such as 0.5, 1, 2; each gives one "
        "point per trial. For a search, the one rate at which it starts.",
    )
    burstiness: Burstiness = Field(
        default=DEFAULT_BURSTINESS,
        title="Burstiness",
        description="For bursty arrivals, the gamma shape of the gaps, as in vLLM: 1 is Poisson, "
        "and lower is burstier.",
    )
    trace: TraceName = Field(
        default="",
        title="Trace",
        description="A file of a templates folder's traces/, to replay. It sets the times and the "
        "lengths of the device's requests.",
    )
    trace_max_tokens: Annotated[int, Field(ge=0, le=2_000_000), WHOLE] = Field(
        default=0,
        title="Longest request of the trace",
        description="A trace's requests with more tokens than this, prompt and reply together, "
        "are left out and counted. 0 leaves none out.",
    )
    search: Search = Field(
        default="none",
        title="Search",
        description="rate looks for the highest request rate at which every tenant meets the SLO.",
    )
    load_split: LoadSplit = Field(
        default=EQUAL_SPLIT,
        title="Split of the load",
        description="equal, or a weight for each tenant: [3, 1] is a busy one and a quiet one.",
    )
    models: Models = Field(
        default=[],
        title="Model of each tenant",
        description="A workload for each tenant, in place of Model. They share one engine and the "
        "lengths of their requests.",
    )
