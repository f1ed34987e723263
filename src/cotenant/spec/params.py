"""The params of the DAGs. Their bounds, titles and descriptions also draw the trigger form."""

import math
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from cotenant.spec.faults import FAULTS, VICTIM_KINDS, Fault, VictimKind
from cotenant.spec.fields import LISTED, WHOLE, as_list, as_names, each_once
from cotenant.spec.goal import Goal
from cotenant.spec.load_params import EQUAL_SPLIT, LoadParams
from cotenant.spec.validation import Model, canonical

EQUAL_SHARES: Literal["equal"] = "equal"
MAX_DURATION_S = 3600
GPU_ONLY_PARAMS = frozenset({"gpus", "execution", "memory_use"})
# Newer than users' modes, so a mode may have an option of such a name, which then stands for it.
PROBE_PARAMS = frozenset({"probes", "probe_options"})
MAX_PROBES = 32


def _one_share(value: Any) -> float:
    try:
        share = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        share = math.nan
    if not share > 0 or math.isinf(share):
        raise ValueError(
            f"expected 'equal', a number above 0 such as 0.5, or a list of them; got {value!r:.80}"
        )
    return share


def parse_shares(value: object) -> Literal["equal"] | float | list[float]:
    if isinstance(value, str) and value.strip().lower() == EQUAL_SHARES:
        return EQUAL_SHARES
    parts = as_list(value)
    if isinstance(value, list) or (isinstance(parts, list) and len(parts) > 1):
        return [_one_share(part) for part in (parts if isinstance(parts, list) else [])]
    return _one_share(value)


Name = Annotated[str, Field(min_length=1, max_length=50)]
Level = Annotated[int, Field(ge=1, le=4096), WHOLE]
Concurrency = Annotated[list[Level], Field(min_length=1, max_length=32), *LISTED]
InputTokens = Annotated[int, Field(ge=1, le=1_000_000), WHOLE]
# With fewer tokens a reply often holds no text, which AIPerf counts as an error.
OutputTokens = Annotated[int, Field(ge=4, le=100_000), WHOLE]
Trials = Annotated[int, Field(ge=1, le=20), WHOLE]
DurationS = Annotated[int, Field(ge=2, le=MAX_DURATION_S), WHOLE]
Share = Annotated[Any, PlainValidator(parse_shares)]
Gpus = Annotated[int, Field(ge=1, le=16), WHOLE]
Execution = Annotated[Literal["graph", "eager"], BeforeValidator(canonical)]
Faults = Annotated[
    list[Fault], BeforeValidator(partial(as_names, "fault", FAULTS)), AfterValidator(each_once)
]
Victims = Annotated[
    list[VictimKind],
    Field(min_length=1),
    BeforeValidator(partial(as_names, "victim", VICTIM_KINDS)),
    AfterValidator(each_once),
]
ProbeNames = Annotated[
    list[Name],
    Field(max_length=MAX_PROBES),
    *LISTED,
    BeforeValidator(lambda value: [] if value is None or canonical(value) == "none" else value),
]
ProbeOptions = Annotated[
    dict[Name, Annotated[dict[str, Any], Field(max_length=64)]],
    Field(max_length=MAX_PROBES),
    BeforeValidator(lambda value: {} if value is None else value),
]


class _Deployment(Model):
    """What is deployed, loaded and harmed."""

    site: Name = Field(title="Site", description="Where to run: a cluster, a node and its device.")
    model: Name = Field(title="Model", description="The workload that every tenant serves.")
    engine: Name = Field(title="Engine", description="The model server.")
    tenants: Annotated[int, Field(ge=1, le=32), WHOLE] = Field(
        title="Tenants", description="How many model servers share the device."
    )
    share: Share = Field(
        title="Share of each tenant",
        description="Each tenant's part of the device: equal, one number such as 0.25, or a list "
        "such as [0.75, 0.25]. Together at most 1.",
    )
    suite: Name = Field(
        title="Suite",
        description="A preset for the load. It fills in the fields that you leave empty.",
    )
    concurrency: Concurrency = Field(
        title="Concurrency levels",
        description="Requests in flight on the whole device. Write a list, such as 2, 4, 8; each "
        "level gives one point per trial. With other arrivals than closed, the highest only sizes "
        "the servers: they work on that many at once, and the rest wait.",
    )
    duration_s: DurationS = Field(
        title="Seconds per point", description="How long requests are sent at each level."
    )
    trials: Trials = Field(
        title="Trials", description="How often the levels are repeated on the same servers."
    )
    input_tokens: InputTokens = Field(
        title="Input tokens", description="Prompt length, before the chat template is added."
    )
    output_tokens: OutputTokens = Field(
        title="Output tokens", description="Length that every reply is forced to have."
    )
    seed: Annotated[int, Field(ge=0, le=2**31 - 1), WHOLE] = Field(
        title="Seed",
        description="Fixes the prompts, the arrivals, and the order of the modes in a study.",
    )
    faults: Faults = Field(
        default=[],
        title="Faults",
        description="What an offender does in the last tenant's place, after the load. On a GPU, "
        "all but oom need the site's consent.",
    )
    victims: Victims = Field(
        default=list(VICTIM_KINDS),
        title="Victims",
        description="The offender's neighbours: the model server under steady load, or a "
        "self-checking compute loop. Each kind has trials of its own.",
    )
    fault_trials: Trials = Field(
        default=2,
        title="Trials per fault",
        description="How often each fault is injected for each kind of victim.",
    )
    probes: ProbeNames = Field(
        default=[],
        title="Probes",
        description="Light watchers that run beside the tenants, from before they start until "
        "the teardown.",
    )
    probe_options: ProbeOptions = Field(
        default={},
        title="Probe options",
        description='By probe, such as {"pidstat": {"interval_s": 1}}. '
        "Listed by: cotenant probes NAME",
    )
    gpus: Gpus = Field(
        default=1,
        title="GPUs",
        description="How many of the node's GPUs to measure at once, each with its own tenants.",
    )
    execution: Execution = Field(
        default="graph",
        title="Execution",
        description="Whether the engine replays CUDA graphs, or launches each kernel (eager).",
    )
    memory_use: float = Field(
        default=0.85,
        ge=0.1,
        le=0.95,
        title="Memory use",
        description="The part of a tenant's GPU memory that its engine may take.",
    )


# The last base's fields come first, in the form too.
class RunParams(Goal, LoadParams, _Deployment):
    """The params of `bench_<mode>`."""

    @property
    def load_parts(self) -> list[float]:
        """Each tenant's part of its device's load."""
        weights = [1] * self.tenants if self.load_split == EQUAL_SPLIT else self.load_split
        return [weight / sum(weights) for weight in weights]

    def for_kind(self, device_kind: str) -> dict[str, Any]:
        """Return those that apply to this kind of device, but no optional one that is unset."""
        unused = set() if device_kind == "gpu" else set(GPU_ONLY_PARAMS)
        unused |= {name for name in (*PROBE_PARAMS, "trace_max_tokens") if not getattr(self, name)}
        return self.model_dump(mode="json", exclude=unused)


def is_param(key: str, value: object) -> bool:
    """Whether one of a run's settings is a common param, and not an option of its mode."""
    is_option = key in PROBE_PARAMS and isinstance(value, bool | str)
    return key in RunParams.model_fields and not is_option
