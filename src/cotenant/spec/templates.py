"""The files under `include/templates/`: modes, engines, workloads and suites."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cotenant.spec.params import Concurrency, DurationS, InputTokens, OutputTokens, Trials
from cotenant.spec.validation import Model

DeviceKind = Literal["cpu", "gpu"]
ShareMeaning = Literal["whole", "ceiling", "floor", "bookkeeping"]
CheckName = Literal["running", "alone", "cores", "own_cores", "cpu_limit", "memory_limit"]
Capability = Literal["limits", "several_cores"]

# AIPerf expands braces in its configuration, and offers no way to escape them.
Location = Annotated[str, Field(pattern=r"^[^{}\n]+$", max_length=1024)]


class Template(Model):
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$", max_length=50)
    description: str


class Requirement(Model):
    """A condition that each tenant must meet, checked before anything is deployed."""

    that: str
    otherwise: str


class Check(Model):
    check: CheckName
    expect: list[int] | float | None = None

    @model_validator(mode="after")
    def _expects_the_right_kind(self) -> Self:
        if isinstance(self.expect, list) != (self.check == "cores"):
            raise ValueError("`cores` expects a list of cores, and no other check does")
        return self


class Mode(Template):
    device_kind: DeviceKind
    gpu_cousin: str | None = None
    single_tenant: bool = False
    compute_share: ShareMeaning
    memory_share: ShareMeaning
    needs: list[Capability] = Field(default_factory=list)
    requires: list[Requirement] = Field(default_factory=list)
    grant: dict[str, Any] = Field(default_factory=dict)
    launcher: list[str] = Field(default_factory=list)
    pod: dict[str, Any] = Field(default_factory=dict)
    container: dict[str, Any] = Field(default_factory=dict)
    evidence: list[dict[str, Any]] = Field(min_length=1)


class Runtime(Model):
    """An image, and the program in it that a pod runs."""

    image: str
    program: str


class Engine(Template):
    runtime: Runtime
    device_kinds: list[DeviceKind]
    port: int = Field(ge=1, le=65535)
    requires: list[Requirement] = Field(default_factory=list)
    args: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    version_args: list[str]
    prefix_caching: bool


class Workload(Template):
    model: Location
    revision: str | None = Field(default=None, pattern=r"^[\w./-]+$")
    tokenizer: Location | None = None
    engine: str
    image: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    weights_mib: int = Field(gt=0)
    context_tokens: int = Field(gt=0)
    startup_limit_s: int = Field(ge=5, le=3600)
    input_tokens: InputTokens
    output_tokens: OutputTokens

    @model_validator(mode="after")
    def _has_a_tokenizer(self) -> Self:
        if self.model.lower().endswith(".gguf") and not self.tokenizer:
            raise ValueError("a GGUF model needs a `tokenizer`, from which AIPerf makes prompts")
        return self


class Suite(Template):
    concurrency: Concurrency
    trials: Trials
    duration_s: DurationS
    input_tokens: InputTokens | None = None
    output_tokens: OutputTokens | None = None
    request_timeout_s: int = Field(default=120, ge=1, le=1800)
