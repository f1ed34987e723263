"""The params of the DAG `size_fleet`. Parsing the DAG imports this module, and no planner."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cotenant.common.validation import Model
from cotenant.config.fields import LISTED, WHOLE, Amount, as_list
from cotenant.config.params import DurationS, Name

MAX_FLEET_SERVICES = 200

_Names = Annotated[list[Name], Field(max_length=32), *LISTED]


class FleetParams(Model):
    """The services for which to plan a fleet, the devices that it may use, and how to verify it."""

    # The reader of files of services checks this.
    services: Any = Field(
        default=None,
        title="Services",
        description="The models to serve, each with its load and SLO. Name a file of a templates "
        "folder's services/, or write a list such as "
        '[{"model": "Qwen/Qwen3-4B", "count": 3, "rate": 2, "slo_ttft_ms": 500}].',
    )
    site: _Names = Field(
        default=[],
        title="Site",
        description="Where to measure. The plan uses devices like this site's. To choose among "
        "several kinds of device, name a site for each, with commas.",
    )
    modes: _Names = Field(
        default=[], title="Sharing modes", description="The ways of sharing that the plan may use."
    )
    # They go by site, since a device's name is known only once a run has used it.
    price_per_hour: Annotated[list[Amount], Field(max_length=32), BeforeValidator(as_list)] = Field(
        default=[],
        title="Price of a device per hour",
        description="In any currency. With several sites, give one for each, in the same order.",
    )
    spares: Annotated[int, Field(ge=0, le=1000), WHOLE] = Field(
        default=0,
        title="Spare devices",
        description="Empty devices to add, which take over from one that fails.",
    )
    concurrency: Annotated[int, Field(ge=1, le=4096), WHOLE] | None = Field(
        default=None,
        title="Requests that a server holds",
        description="The most requests that one server works on at once. Further ones wait.",
    )
    rounds: Annotated[int, Field(ge=1, le=20), WHOLE] = Field(
        default=1,
        title="Rounds",
        description="How often each new profile and mix is deployed afresh and measured. A mix "
        "must meet its SLOs in every round.",
    )
    duration_s: DurationS | None = Field(
        default=None,
        title="Seconds to verify a mix",
        description="The least time for which each mix runs at its planned load. It runs for "
        "longer if an SLO's percentile needs more requests.",
    )
    max_repacks: Annotated[int, Field(ge=0, le=10), WHOLE] = Field(
        default=3,
        title="Times to pack again",
        description="How often a new packing may be verified after a mix has missed an SLO or "
        "failed.",
    )
