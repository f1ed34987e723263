"""A site's meters beside NVML, and the store to which its power models are pushed."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cotenant.spec.validation import Model, canonical

# Joules or watts in one of each.
ENERGY_UNITS = {
    "microjoules": 1e-6,
    "millijoules": 1e-3,
    "joules": 1.0,
    "watt_hours": 3600.0,
    "kilowatt_hours": 3.6e6,
}
POWER_UNITS = {"milliwatts": 1e-3, "watts": 1.0, "kilowatts": 1e3}

_LABELS = r"""\{(?:[^"'`{}]|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)*\}"""
_NAME = r"[A-Za-z_:][\w:]*"
_SELECTOR = re.compile(rf"{_NAME}\s*(?:{_LABELS})?|{_LABELS}")
_LABELLED_SELECTOR = re.compile(rf"(?:{_NAME}\s*)?{_LABELS}")

Word = BeforeValidator(lambda value: canonical(value) if isinstance(value, str) else value)
PromQl = Annotated[
    str,
    Field(min_length=1, max_length=2000),
    # A query that was copied from a web page may hold no-break spaces.
    BeforeValidator(
        lambda text: text.replace("\xa0", " ").strip() if isinstance(text, str) else text
    ),
]
SeriesName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$", max_length=40)]
ConnectionId = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=200)]


class Query(Model):
    """`$node` and `$gpu_uuid` stand for the run's node and GPU."""

    query: PromQl
    # With `one`, series that disagree are refused.
    combine: Annotated[Literal["one", "sum"], Word] = "one"
    # How many series the sum has. A power run's preflight refuses a meter's sum without it.
    parts: int | None = Field(default=None, ge=1, le=64)
    # For an expression: the series whose scrapes date its values. By default, its first.
    dated_by: PromQl | None = None

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if self.parts and self.combine != "sum":
            raise ValueError("parts needs combine: sum")
        if self.dated_by and not _SELECTOR.fullmatch(self.dated_by):
            raise ValueError('dated_by is a metric with labels, such as up{job="pdu"}')
        if not (self.is_selector or self.dated_by or _LABELLED_SELECTOR.search(self.query)):
            raise ValueError(
                "the query is no plain metric, and Prometheus does not say when an expression's "
                "value was read; name the metric whose scrapes date it, in dated_by"
            )
        return self

    @property
    def is_selector(self) -> bool:
        return bool(_SELECTOR.fullmatch(self.query))

    @property
    def scraped(self) -> str:
        """The selector whose samples give the times."""
        if self.is_selector:
            return self.query
        return self.dated_by or _LABELLED_SELECTOR.findall(self.query)[0]


class MeterQuery(Query):
    """A unit of energy makes it a counter, and a unit of power a gauge."""

    unit: Annotated[
        Literal[
            "microjoules",
            "millijoules",
            "joules",
            "watt_hours",
            "kilowatt_hours",
            "milliwatts",
            "watts",
            "kilowatts",
        ],
        Word,
    ]

    @model_validator(mode="after")
    def _a_counter_is_no_power(self) -> Self:
        name = self.query.partition("{")[0].strip().lower()
        if self.is_selector and not self.is_counter and re.search("joules|energy_cons", name):
            raise ValueError(f"{name} counts energy, so its unit cannot be {self.unit}")
        return self

    @property
    def is_counter(self) -> bool:
        return self.unit in ENERGY_UNITS

    @property
    def scale(self) -> float:
        return (ENERGY_UNITS | POWER_UNITS)[self.unit]


class FeatureQuery(Query):
    kind: Annotated[Literal["counter", "gauge"], Word]

    @property
    def is_counter(self) -> bool:
        return self.kind == "counter"


class PrometheusMeters(Model):
    conn_id: ConnectionId
    # By component, such as `package` or `platform`.
    meters: dict[SeriesName, MeterQuery] = Field(default_factory=dict, max_length=8)
    features: dict[SeriesName, FeatureQuery] = Field(default_factory=dict, max_length=16)

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if not self.meters and not self.features:
            raise ValueError("name at least one query, under meters or features")
        if twice := sorted(self.meters.keys() & self.features.keys()):
            raise ValueError(f"{twice[0]} names both a meter and a feature")
        return self


class ModelStore(Model):
    conn_id: ConnectionId
    bucket: str = Field(pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")
    prefix: Annotated[
        str,
        Field(pattern=r"^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$", max_length=200),
        BeforeValidator(lambda value: value.strip("/") if isinstance(value, str) else value),
    ] = ""


class SiteMeters(Model):
    """The keys of a site's `power` that say where energy is read and where models go."""

    # Left out, RAPL is read where the device is a CPU. It takes a read-only host path.
    rapl: bool | None = None
    # The node's folder that holds `powercap`. That itself cannot be mounted where it is absent.
    rapl_path: str = Field(default="/sys/devices/virtual", pattern=r"^(/[\w.-]+)+$")
    prometheus: PrometheusMeters | None = None
    store: ModelStore | None = None

    def reads_rapl(self, device_kind: str) -> bool:
        return device_kind == "cpu" if self.rapl is None else self.rapl
