"""The parts of a mode's file: its options, what it needs of a cluster, and its evidence."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from cotenant.spec.validation import Model, match_name

CpuCheck = Literal["running", "alone", "cores", "own_cores", "cpu_limit", "memory_limit"]
GpuCheck = Literal[
    "idle_at_start",
    "no_foreign_process",
    "same_gpu",
    "memory_seen",
    "sms_seen",
    "memory_cap",
    "compute_cap",
    "hami_library",
    "no_hami_library",
    "mps_client",
    "no_mps",
    "no_mps_in_nvml",
    "own_partition",
    "mig_instance",
]
CheckName = CpuCheck | GpuCheck
WHOLE_GPUS = "whole"


class Option(Model):
    """A param that only this mode has: a switch, or one of `choices`."""

    description: str
    default: bool | str
    choices: list[str] = Field(default_factory=list)
    # A switch that decides whether the compute share is a ceiling, for the simulators.
    caps_compute: bool = False

    @model_validator(mode="after")
    def _default_is_valid(self) -> Self:
        if isinstance(self.default, bool) == bool(self.choices):
            raise ValueError("give a default of true or false, or `choices` and one of them")
        if self.choices and self.default not in self.choices:
            raise ValueError(f"the default {self.default!r} is not among the choices")
        return self

    def chosen(self, name: str, value: object) -> bool | str:
        if self.choices:
            return match_name(name, value, self.choices)
        return match_name(name, value, ["true", "false"]) == "true"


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


class Installed(Model):
    """Something that the cluster must have and that no run will set up."""

    # A cluster-wide object, as group/version/plural/name; without the name, the kind alone.
    object: str | None = Field(default=None, pattern=r"^[\w.-]+(/[\w.:-]+){2,3}$")
    # A label of the node, with a value that `equals` a text or is `at_least` a number.
    label: str | None = None
    equals: str | None = None
    at_least: int | None = None
    # For a label that only some clusters have, where the mode's evidence would show the lack.
    may_be_unset: bool = False
    # A condition of the node that is True.
    condition: str | None = None
    fix: str

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if sum(map(bool, (self.object, self.label, self.condition))) != 1:
            raise ValueError("give exactly one of `object`, `label` and `condition`")
        return self


class NodeTarget(Model):
    """The node's settings that a mode needs, and the signs that they have taken effect."""

    plugin: str | None = None
    plugin_config: str | None = None
    # One for each tenant of a GPU. With none, MIG is off.
    mig_profiles: list[str] = Field(default_factory=list)
    advertises: dict[str, int] = Field(default_factory=dict)
    advertises_at_least: dict[str, int] = Field(default_factory=dict)
    # The values that will do for each label; an empty one stands for its absence.
    labels: dict[str, list[str]] = Field(default_factory=dict)
    annotations: list[str] = Field(default_factory=list)
    dra_driver: str | None = None


class MpsDaemon(Model):
    """An MPS control daemon that the run starts and stops itself."""

    version: Literal[2, 3]


Patch = dict[str, Any]
