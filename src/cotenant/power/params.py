"""The params of `power_model` and the options of `power fit`.

Their bounds, titles and descriptions also make up Airflow's trigger form. The training params need
no device, so a retraining may change them; the recording params cannot be changed afterwards.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal, get_args
from uuid import UUID

from pydantic import AfterValidator, BeforeValidator, Field

from cotenant.common.validation import Model, canonical
from cotenant.config.fields import WHOLE, as_list, as_names, each_once
from cotenant.config.templates import DeviceKind

EnergySource = Literal["nvml", "rapl", "prometheus"]
Extractor = Literal["default", "smooth"]
Isolator = Literal["none", "min", "profile", "trainer"]
FeatureGroup = Literal[
    "utilization", "utilization_clocks", "counters", "counters_clocks", "full", "third_party"
]
# The trainers are listed simplest first, since the earlier one wins a tie.
Trainer = Literal[
    "linear",
    "sgd",
    "clock_aware",
    "logarithmic",
    "exponential",
    "logistic",
    "polynomial",
    "svr",
    "knn",
    "gradient_boosting",
    "xgboost",
]
Output = Literal["AbsPower", "DynPower"]

ENERGY_SOURCES: tuple[EnergySource, ...] = get_args(EnergySource)
FEATURE_GROUPS: tuple[FeatureGroup, ...] = get_args(FeatureGroup)
TRAINERS: tuple[Trainer, ...] = get_args(Trainer)

_ONCE = AfterValidator(each_once)
Trainers = Annotated[list[Trainer], BeforeValidator(partial(as_names, "trainer", TRAINERS)), _ONCE]
_Sources = Annotated[
    list[EnergySource],
    Field(min_length=1),
    BeforeValidator(partial(as_names, "energy source", ENERGY_SOURCES)),
    _ONCE,
]
_Groups = Annotated[
    list[FeatureGroup],
    Field(min_length=1),
    BeforeValidator(partial(as_names, "feature group", FEATURE_GROUPS)),
    _ONCE,
]
# The valid names of each param that is a list, for the form's multi-selects.
LIST_CHOICES: dict[str, tuple[str, ...]] = {
    "energy_sources": ENERGY_SOURCES,
    "feature_groups": FEATURE_GROUPS,
    "abs_trainers": TRAINERS,
    "dyn_trainers": TRAINERS,
}

SERVING = "serving"
KERNELS = ("compute", "tensor", "memory", "mixed")
# The stress-ng stressors that Kepler's training pipeline runs.
_STRESSORS = ("cpu", "branch", "regs", "l1cache", "cache", "stream", "vm-rw", "sctp")
LOADS: dict[DeviceKind, tuple[str, ...]] = {
    "gpu": (*KERNELS, SERVING),
    "cpu": (*_STRESSORS, SERVING),
}
ALL_LOADS = (*KERNELS, *_STRESSORS, SERVING)

_LIST = (
    Field(max_length=16),
    BeforeValidator(lambda value: [] if value is None else as_list(value)),
    AfterValidator(each_once),
)
_Text = Annotated[
    str,
    Field(max_length=250),
    BeforeValidator(lambda text: text.strip() if isinstance(text, str) else text),
    BeforeValidator(lambda text: "" if text is None else text),
]


def _as_job_id(text: str | None) -> str | None:
    if text is None or not text.strip():
        return None
    try:
        return str(UUID(text.strip()))
    except ValueError:
        raise ValueError(f"expected a job_id of results.power_models, got {text!r:.80}") from None


class Gate(Model):
    """The largest errors on held-out workloads with which a power model still passes."""

    max_mae_w: float = Field(
        default=10,
        gt=0,
        le=10_000,
        title="Gate: error in watts",
        description="A model passes if its mean error on held-out workloads is within this, or "
        "within the percentage below and ten times this.",
    )
    max_mape_pct: float = Field(
        default=20,
        gt=0,
        le=100,
        title="Gate: error in percent",
        description="For AbsPower, the mean percentage error. For DynPower, whose watts may be "
        "near 0, the mean error as a part of the mean power.",
    )


class _StageParams(Model):
    """The params of the extraction, isolation and training stages."""

    energy_sources: _Sources = Field(
        default=list(ENERGY_SOURCES),
        title="Energy sources",
        description="The meters to model, of those that the site has.",
    )
    extractor: Annotated[Extractor, BeforeValidator(canonical)] = Field(
        default="default",
        title="Extractor",
        description="default makes one row of rates from each stretch of readings; smooth adds a "
        "trailing mean within each step.",
    )
    row_s: float = Field(
        default=1,
        ge=0.1,
        le=60,
        title="Seconds per row",
        description="The shortest stretch of readings that makes one training row.",
    )
    settle_s: float = Field(
        default=2,
        ge=0,
        le=120,
        title="Seconds to settle",
        description="Left out at the start of each step, up to half of it, since meters lag.",
    )
    smooth_rows: Annotated[int, Field(ge=2, le=600), WHOLE] = Field(
        default=30,
        title="Rows to smooth over",
        description="The smooth extractor's window, or half a step's rows if that is less.",
    )
    isolator: Annotated[Isolator, BeforeValidator(canonical)] = Field(
        default="profile",
        title="Isolator",
        description="What is taken off the power for DynPower: nothing (none), the lowest reading "
        "(min), the idle power at the same clocks (profile), or what an AbsPower model predicts "
        "for the background (trainer).",
    )
    abs_models_from: Annotated[
        Annotated[str, Field(max_length=50)] | None, AfterValidator(_as_job_id)
    ] = Field(
        default=None,
        title="AbsPower models from",
        description="For the trainer isolator: the job_id of an earlier power run on the same "
        "node type. Left empty, this run's own AbsPower models serve.",
    )
    feature_groups: _Groups = Field(
        default=list(FEATURE_GROUPS),
        title="Feature groups",
        description="Each is trained if the recording has its features.",
    )
    abs_trainers: Trainers = Field(
        default=list(TRAINERS),
        title="AbsPower trainers",
        description="The kinds of model to fit to the whole power.",
    )
    dyn_trainers: Trainers = Field(
        default=list(TRAINERS),
        title="DynPower trainers",
        description="The kinds of model to fit to what the isolator leaves.",
    )


class TrainingParams(Gate, _StageParams):
    """The part of `power_model`'s params that a retraining can change."""


class TableChoices(Gate):
    """The options of `power fit`."""

    trainers: Annotated[Trainers, Field(min_length=1)]
    isolator: Annotated[Isolator, BeforeValidator(canonical)] | None


def _as_loads(value: object) -> object:
    """Parse the param `loads`. `all` gives an empty list, meaning the device's default loads."""
    names = as_names("load", ALL_LOADS, value)
    return [] if names == list(ALL_LOADS) else names


class RecordingParams(Model):
    """The params that say what is recorded. A retraining takes none of them."""

    device: _Text = Field(
        default="",
        title="Device",
        description="One of the site's GPUs, by its name there. Left empty, the first.",
    )
    loads: Annotated[list[str], BeforeValidator(_as_loads), AfterValidator(each_once)] = Field(
        default=[],
        title="Loads",
        description="On a GPU, the kernels compute, tensor, memory and mixed; on a CPU, "
        "stress-ng's stressors; on both, serving. Left empty, all of the device's but sctp.",
    )
    duty_cycles: Annotated[list[Annotated[int, Field(ge=5, le=100), WHOLE]], *_LIST] = Field(
        default=[],
        title="Duty cycles",
        description="The percentages of the time in which a GPU's kernels run, from 5 to 100. "
        "Left empty: 20, 40, 60, 80, 100.",
    )
    workers: Annotated[list[Annotated[int, Field(ge=1, le=1024), WHOLE]], *_LIST] = Field(
        default=[],
        title="Workers",
        description="The counts of stress-ng's workers. Left empty: 1, 2, 4 and 8 as far as there "
        "are cores, and then 16, 24 and so on to 8 more than the cores.",
    )
    concurrency: Annotated[list[Annotated[int, Field(ge=1, le=4096), WHOLE]], *_LIST] = Field(
        default=[],
        title="Concurrency levels",
        description="The requests in flight while serving. Left empty: 1, 4, 16, 64 on a GPU, and "
        "1, 2, 4 on a CPU.",
    )
    model: _Text = Field(
        default="", title="Model", description="What is served. Left empty, as in a benchmark."
    )
    engine: _Text = Field(
        default="", title="Engine", description="The model server. Left empty, the model's own."
    )
    clock_steps: Annotated[int, Field(ge=0, le=8), WHOLE] = Field(
        default=0,
        title="Clock steps",
        description="At how many locked clocks the loads are repeated. The site must allow it.",
    )
    idle_s: Annotated[int, Field(ge=2, le=1800), WHOLE] = Field(
        default=100, title="Seconds at idle", description="How long the idle device is read."
    )
    stress_s: Annotated[int, Field(ge=2, le=600), WHOLE] = Field(
        default=30,
        title="Seconds per stress",
        description="How long each load runs at each level. A slow meter needs more.",
    )
    rest_s: Annotated[int, Field(ge=0, le=600), WHOLE] = Field(
        default=5, title="Seconds of rest", description="The pause after each stress."
    )


class _SourceParams(Model):
    """The params that say where the samples come from: a site, or an earlier run."""

    site: _Text = Field(
        default="", title="Site", description="Where to run: a cluster, a node and its device."
    )
    retrain_from: _Text = Field(
        default="",
        title="Retrain from",
        description="An earlier power run, by its job_id, the first digits of that, or its Airflow "
        "run id. Its stored samples are used, and no node is touched.",
    )


# The last base's fields come first, in the form too.
class PowerParams(TrainingParams, RecordingParams, _SourceParams):
    """All the params of the DAG `power_model`."""


@dataclass(frozen=True)
class StoreAccess:
    """The address and credentials of an S3-compatible store."""

    # None stands for AWS.
    endpoint_url: str | None
    # None stands for the credentials that boto3 finds in the environment.
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)
    session_token: str | None = field(default=None, repr=False)
    region: str = "us-east-1"
    verify: bool | str = True
