"""What a load tool reports of one load on one server, in the same terms for every tool."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from cotenant.analysis.records import TenantLoad
from cotenant.errors import InputError

Row = dict[str, Any]
# Text and numbers that the warehouse can store.
Name = Annotated[str, msgspec.Meta(max_length=500, pattern="^[^\0\ud800-\udfff]*$")]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**30)]
Concurrency = Annotated[int, msgspec.Meta(ge=1, le=10**6)]
Rate = Annotated[float, msgspec.Meta(ge=1e-9, le=1e6)]

_MAX_LABEL_LENGTH = 200
# Of the shorter of two results. Less is one's tail meeting the other's start.
_TOGETHER_FROM = 0.5
_ENDPOINTS = {
    **dict.fromkeys(("chat", "chat_completions", "openai_chat"), None),
    **dict.fromkeys(("text_completions", "openai", "vllm"), "completions"),
}


@dataclass(frozen=True)
class Workload:
    """What the tool was told to send. None is not stated, or for `endpoint` is chat."""

    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    # A file, a public dataset, or whatever sets synthetic prompts apart from plain ones.
    dataset: str | None = None
    endpoint: str | None = None
    # False where runs with other prompts may have the same `dataset`.
    identifies_prompts: bool = False


@dataclass(frozen=True)
class AskedLoad:
    arrival: str
    # The requests to keep in flight in a closed loop, and in an open one the most allowed.
    concurrency: int | None = None
    rate: float | None = None
    # The shape of the gamma distribution of the gaps between requests, unless it is 1.
    burstiness: float | None = None
    # For how long the load was changing.
    ramp_s: float = 0
    # One of our own runs, whose account of its load is judged as it was in the run.
    is_own: bool = False


@dataclass(frozen=True)
class Stated:
    """The figures in a tool's summary."""

    # By the names of the columns of `tenant_points`.
    figures: Row
    duration_s: float | None = None
    mean_in_flight: float | None = None
    peak_in_flight: float | None = None
    # Where a time limit ended the load: its length, and the requests that it cut off.
    time_limit_s: float | None = None
    unfinished: int = 0
    is_complete: bool = True
    # True if its replies were streamed although it may state no TTFT.
    is_streamed: bool = False
    # The length that every reply should have, where one was asked for.
    asked_length: int | None = None
    # Further columns of `points`, which hold only where it is the device's one tenant.
    of_device: Row = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ToolResult:
    """What one tenant adds to a point. It has records, a summary or both."""

    tenant: str
    phase: str
    workload: Workload
    asked: AskedLoad | None
    stated: Stated | None
    load: TenantLoad | None
    # Unix seconds, if they are known.
    times: tuple[float, float] | None
    versions: Mapping[str, str] = field(default_factory=dict)
    # What the user had the tool write into its result, such as the server's settings.
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def span(self) -> tuple[float, float]:
        return self.times or (0, 0)

    def seconds_with(self, other: "ToolResult") -> float:
        return max(0, min(self.span[1], other.span[1]) - max(self.span[0], other.span[0]))

    @property
    def length_s(self) -> float:
        return self.seconds_with(self)

    def ran_with(self, other: "ToolResult") -> bool:
        enough_s = _TOGETHER_FROM * min(self.length_s, other.length_s)
        return self.tenant != other.tenant and self.seconds_with(other) > enough_s


def group_by_time(results: Sequence[ToolResult]) -> list[list[ToolResult]]:
    """Group the results that ran at the same time, as the tenants of one point, earliest first."""
    groups: list[list[ToolResult]] = []
    for result in sorted(results, key=lambda each: each.span):
        met = [group for group in groups if any(map(result.ran_with, group))]
        if not met:
            groups.append([result])
        elif len(met) == 1 and all(map(result.ran_with, met[0])):
            met[0].append(result)
        else:
            others = ", ".join(f"{each.tenant} ({each.phase})" for group in met for each in group)
            raise InputError(
                f"{result.tenant} ({result.phase}) ran beside only some of {others}, so it is "
                "not clear which are the tenants of one point; import one point at a time"
            )
    return [sorted(group, key=lambda each: each.tenant) for group in groups]


def gamma_arrival(shape: float | None) -> tuple[str, float | None]:
    """Return the name and the burstiness of arrivals whose gaps have this gamma shape."""
    if not shape or shape == 1:
        return "poisson", None
    if shape > 1e6:
        return "constant", None
    return "bursty" if shape < 1 else "gamma", shape


def endpoint_name(stated: str | None) -> str | None:
    """Return one name for an API however a tool spells it, and None for chat."""
    name = label(stated or "chat").lower().strip("/").removeprefix("v1/")
    name = name.replace("/", "_").replace("-", "_").replace(" ", "_")
    return _ENDPOINTS.get(name, name.removeprefix("openai_"))


def label(value: object) -> str:
    """Return short, printable text. Long values that differ still give different text."""
    text = "".join(filter(str.isprintable, str(value)))
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{text[: _MAX_LABEL_LENGTH - len(digest) - 4]}... {digest}"


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings by dotted names, leaving out those that are empty, zero or false."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flat_settings(value, f"{prefix}{name}.")
        elif value:
            yield f"{prefix}{name}", value


def stated_length(value: object) -> int | None:
    """Return a length in tokens from a tool's settings, or None if the value is no length."""
    return round(value) if isinstance(value, int | float) and 1 <= value <= 1e9 else None


def dataset_name(source: object, details: Mapping[str, Any]) -> str | None:
    """Name a dataset by its source and settings. Plain synthetic prompts have no name."""
    listed = ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in sorted(details.items())
    )
    if not listed:
        return label(source) if source else None
    return label(f"{source or 'synthetic'} ({listed})")
