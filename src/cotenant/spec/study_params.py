"""The params that `compare_modes` adds to those of a run."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cotenant.spec.fields import LISTED, WHOLE
from cotenant.spec.params import Name
from cotenant.spec.validation import Model, canonical

MAX_RETRIES = 3
DEFAULT_MARGIN_PCT = 5.0

ArmName = Annotated[str, Field(min_length=1, max_length=100)]
# The trigger form sends null for a field that is left empty.
_MAY_BE_EMPTY = BeforeValidator(lambda value: [] if value is None else value)
_Filters = Annotated[
    list[dict[str, Any]],
    Field(max_length=32),
    BeforeValidator(lambda value: [value] if isinstance(value, dict) and value else value or []),
]


class StudyParams(Model):
    modes: Annotated[list[Name], Field(min_length=1, max_length=32), *LISTED] = Field(
        title="Modes",
        description="The ways of sharing to compare. A mode for one tenant "
        "runs with one, whatever Tenants says.",
    )
    rounds: Annotated[int, Field(ge=1, le=20), WHOLE] = Field(
        title="Rounds",
        description="How often each mode is deployed afresh and measured. One gives no interval; "
        "take five for a decision.",
    )
    baseline: Annotated[list[ArmName], Field(max_length=4), *LISTED, _MAY_BE_EMPTY] = Field(
        default=[],
        title="Baseline",
        description="The arm, or arms, to which the others are compared. If empty: the first, and "
        "native_pair too where it runs.",
    )
    margin_pct: float = Field(
        default=DEFAULT_MARGIN_PCT,
        gt=0,
        le=50,
        title="Margin, %",
        description="Two arms are equivalent if they are shown to differ by less than this.",
    )
    retries: Annotated[int, Field(ge=0, le=MAX_RETRIES), WHOLE] = Field(
        default=0,
        title="Retries",
        description="How often a run is tried again after a failure that would most likely "
        "repeat. A run that is cut off by a crash resumes in any case.",
    )
    arms: list[dict[str, Any]] = Field(
        default=[],
        max_length=32,
        title="Arms",
        description="Modes with settings or a site of their own, such as "
        '[{"mode": "mps", "limits": false}]. If you leave Modes empty, only these run.',
    )
    grid: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(
        default={},
        title="Grid",
        description="Params or options to sweep, each with its values, such as "
        '{"tenants": [2, 3, 4]}. Every arm runs with every combination.',
    )
    include: _Filters = Field(
        default=[],
        title="Include",
        description="If not empty, only the grid's cells that match one of these run, such as "
        '[{"mode": "mig", "tenants": [2, 3]}, {"mode": "hami"}].',
    )
    exclude: _Filters = Field(
        default=[],
        title="Exclude",
        description="The grid's cells that match one of these do not run.",
    )
    load_per: Annotated[Literal["device", "tenant"], BeforeValidator(canonical)] = Field(
        default="device",
        title="Load per",
        description="Whose load the concurrency and the rates are. With tenant, they are "
        "multiplied by each arm's tenants.",
    )
    max_tenants: Annotated[int, Field(ge=0, le=32), WHOLE] = Field(
        default=0,
        title="Search for the most tenants, up to",
        description="Finds the most tenants per device at which the worst still meets the SLO. "
        "Give an SLO and one load, which is each tenant's. 0 does not search.",
    )
