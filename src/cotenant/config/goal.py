"""What the user wants of a mode: limits on latency, a price and a need for isolation."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from cotenant.common.validation import Model, canonical

Isolation = Literal["none", "crashes", "slowdowns"]
_ISOLATION_WORDS = {"true": "crashes", "yes": "crashes", "required": "crashes"}
_ISOLATION_WORDS |= {"false": "none", "no": "none", "": "none"}


def _isolation(value: object) -> str:
    return _ISOLATION_WORDS.get(canonical(value), canonical(value))


def _zero_if_absent(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return 0 if value is None or value == "" else value


# 0 stands for none, since the trigger form handles a field that can be null badly.
_Amount = Annotated[float, Field(ge=0, le=1e7), BeforeValidator(_zero_if_absent)]


class Goal(Model):
    """The SLO, the price of a device, and the isolation by which results are judged."""

    slo_ttft_ms: _Amount = Field(
        default=0,
        title="SLO: time to first token, ms",
        description="The longest that a request may wait for its first token. 0 sets no limit.",
    )
    slo_itl_ms: _Amount = Field(
        default=0,
        title="SLO: inter-token latency, ms",
        description="The longest mean time between a request's tokens. 0 sets no limit.",
    )
    slo_percentile: float = Field(
        default=99,
        ge=50,
        le=100,
        title="SLO: percentile",
        description="The part of every tenant's requests, in percent, that must be within both "
        "limits. A failed request is not.",
    )
    price_per_hour: _Amount = Field(
        default=0,
        title="Price of a device per hour",
        description="In any currency; costs come out in the same. 0 leaves them out.",
    )
    isolation: Annotated[Isolation, BeforeValidator(_isolation)] = Field(
        default="none",
        title="Isolation needed",
        description="What must not reach a tenant from its neighbour: none, crashes, or "
        "slowdowns (and crashes). Only fault trials can show it.",
    )

    @property
    def has_slo(self) -> bool:
        return bool(self.slo_ttft_ms or self.slo_itl_ms)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], source: str = "bad goal") -> Self:
        """Return the goal that is stated in `settings`, ignoring every other key."""
        return cls.parse({k: v for k, v in settings.items() if k in cls.model_fields}, source)
