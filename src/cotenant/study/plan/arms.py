"""Builds and names the arms of a study. An arm is a mode with its settings and its site."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cotenant.common.errors import InputError
from cotenant.common.validation import canonical, match_keys
from cotenant.config.catalogue import Catalogue
from cotenant.config.params import PROBE_PARAMS, RunParams, is_param
from cotenant.config.templates import Mode, Suite

# The control arm for each kind of device. A GPU is attached by its UUID, since a node that is set
# up for another sharing layer has no stock device plugin.
_CONTROLS = {"gpu": {"mode": "exclusive", "attach": "uuid"}, "cpu": {"mode": "cpu_exclusive"}}
MAX_NAME_LENGTH = 100
# The params that can hold a value for each tenant.
PER_TENANT_PARAMS = ("share", "load_split", "models")


@dataclass(frozen=True)
class PlannedArm:
    """One configuration that a study is asked to run, before its runs are planned."""

    mode: Mode
    # The params and options in which it differs from its study.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    # Whether the arm is skipped, and not refused, if it cannot run.
    optional: bool = False
    # In a grid: the arm that it is a cell of, and the values that it takes from the grid.
    swept_from: "PlannedArm | None" = None
    swept: Mapping[str, Any] = field(default_factory=dict)

    @property
    def origin(self) -> "PlannedArm":
        """The arm as it was given, before it was swept over a grid."""
        return self.swept_from or self

    def conf(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the params of the arm's runs: the study's that apply, and then its overrides."""
        return {**self.inherited_from(shared), **self.overrides}

    def inherited_from(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the study's params and options that apply to this arm."""
        taken = {key: value for key, value in shared.items() if self._inherits(key, value)}
        if self.mode.single_tenant and taken.get("models"):
            taken["models"] = taken["models"][:1]
        return taken

    def _inherits(self, key: str, value: object) -> bool:
        """Tell whether the study's value of a param or option applies to this arm."""
        if key in self.overrides:
            return False
        if self.mode.single_tenant and key in ("tenants", "share", "load_split"):
            return False
        if key == "tenants":
            return not any(isinstance(self.overrides.get(each), list) for each in PER_TENANT_PARAMS)
        if not is_param(key, value):
            return key in self.mode.options
        return key not in PROBE_PARAMS or PROBE_PARAMS.isdisjoint(self.mode.options)

    def name_without(self, key: str) -> str:
        """Return the name that the arm would have if the grid did not sweep `key`."""
        parts = (name_part(each, value) for each, value in self.swept.items() if each != key)
        return "-".join([self.origin.name, *parts])


def arm_from(catalogue: Catalogue, given: Mapping[str, Any]) -> PlannedArm:
    """Build an arm from an item of the param `arms`. An unknown mode or key is refused."""
    mode_name = next((value for key, value in given.items() if canonical(key) == "mode"), None)
    if mode_name is None:
        raise InputError(f"arms: {dict(given)!r:.80} names no `mode`")
    mode = catalogue.get(Mode, mode_name)
    valid = ["mode", "name", *RunParams.model_fields, *mode.options]
    overrides = match_keys(f"key of an arm of {mode.name}", given, valid)
    del overrides["mode"]
    if "site" in overrides:
        overrides["site"] = catalogue.site_name(overrides["site"])
    name = str(overrides.pop("name", ""))
    if not re.fullmatch(rf"[\w.-]{{0,{MAX_NAME_LENGTH}}}", name, re.ASCII):
        raise InputError(f"arms: the name {name!r:.80} may hold only letters, digits and _ . -")
    return PlannedArm(mode, overrides, name)


def suite_arms(catalogue: Catalogue, suite: Suite, chosen: Mapping[str, Any]) -> list[PlannedArm]:
    """Return each arm of a suite in each of its executions. The user's params override both."""
    listed = [replace(arm_from(catalogue, each), optional=True) for each in suite.arms]
    arms = [
        replace(
            arm, overrides={key: value for key, value in arm.overrides.items() if key not in chosen}
        )
        for arm in listed
    ]
    if "execution" in chosen or not suite.executions:
        return arms
    return [
        replace(
            arm,
            overrides={**arm.overrides, "execution": execution},
            name=f"{arm.name or arm.mode.name}-{execution}",
        )
        for execution in suite.executions
        for arm in arms
    ]


def controls_for(
    catalogue: Catalogue, arms: Sequence[PlannedArm], study_site: str
) -> list[PlannedArm]:
    """Return an unshared control arm for each site that has none, if there are several sites.

    The controls show how the nodes themselves differ.
    """
    kinds = {arm.overrides.get("site", study_site): arm.mode.device_kind for arm in arms}
    covered = {arm.overrides.get("site", study_site) for arm in arms if arm.mode.single_tenant}
    return [
        replace(
            arm_from(catalogue, _CONTROLS[kind] | {"site": site}),
            name=f"control-{site}",
            optional=True,
        )
        for site, kind in kinds.items()
        if len(kinds) > 1 and site not in covered
    ]


def with_names(arms: Sequence[PlannedArm], study_site: str) -> list[PlannedArm]:
    """Give each unnamed arm a name from its mode and overrides, and refuse a repeated name."""
    named = [replace(arm, name=arm.name or _name(arm, study_site)) for arm in arms]
    names = [canonical(arm.name) for arm in named]
    for arm in named:
        if names.count(canonical(arm.name)) > 1:
            raise InputError(f"modes: {arm.name} is listed twice")
    return named


def in_stored_order(values: Mapping[str, Any]) -> dict[str, Any]:
    """Order keys as Postgres does in a DAG run's conf, so that a name is the same everywhere."""
    return {key: values[key] for key in sorted(values, key=lambda key: (len(key), key))}


def name_part(key: str, value: object) -> str:
    """Return the part of an arm's name for one swept value, such as `tenants_2`."""
    items = value if isinstance(value, list) else [value]
    words = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in items]
    text = "_".join([key, *(words or ["none"])]).lower()
    # Airflow refuses two dots in a run's id.
    return re.sub(r"([^\w.-]|\.\.)+", "_", text, flags=re.ASCII)


def _name(arm: PlannedArm, study_site: str) -> str:
    overrides = {
        key: value for key, value in arm.overrides.items() if (key, value) != ("site", study_site)
    }
    words = [
        arm.mode.name,
        *(f"{key}_{value}".lower() for key, value in in_stored_order(overrides).items()),
    ]
    return re.sub(r"[^\w.-]+", "_", "-".join(words), flags=re.ASCII).strip("_")[:MAX_NAME_LENGTH]
