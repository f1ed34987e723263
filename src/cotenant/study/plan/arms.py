"""Builds and names the arms of a study, and sweeps them over a grid of param values.

An arm is a mode with its settings and its site.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Annotated, Any, NamedTuple

from pydantic import create_model

from cotenant.common.errors import InputError
from cotenant.common.validation import Model, canonical, match_keys, match_name
from cotenant.config.catalogue import Catalogue
from cotenant.config.params import (
    GPU_ONLY_PARAMS,
    PROBE_PARAMS,
    SINGLE_LOAD_PARAMS,
    RunParams,
    is_param,
)
from cotenant.config.service_files import given_services
from cotenant.config.site import Site
from cotenant.config.templates import DeviceKind, Engine, Mode, Suite, Template

# The control arm for each kind of device. A GPU is attached by its UUID, since a node that is set
# up for another sharing layer has no stock device plugin.
_CONTROLS = {"gpu": {"mode": "exclusive", "attach": "uuid"}, "cpu": {"mode": "cpu_exclusive"}}
MAX_NAME_LENGTH = 100
# The params that can hold a value for each tenant.
PER_TENANT_PARAMS = ("share", "load_split", "models")

_TEMPLATES: dict[str, type[Template]] = {"engine": Engine, "suite": Suite}
MAX_CELLS = 10_000
MAX_VALUES = 100
MAX_ARMS = 256
Filter = Mapping[str, Any]


@dataclass(frozen=True)
class PlannedArm:
    """One configuration that a study is asked to run, before its runs are planned."""

    mode: Mode
    # The params and options in which it differs from its study.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    # Whether the arm is skipped, and not refused, if it cannot run.
    optional: bool = False
    # In a grid: the arm that it was expanded from, and the values that it takes from the grid.
    swept_from: "PlannedArm | None" = None
    swept: Mapping[str, Any] = field(default_factory=dict)
    # Without this, `overrides` holds all its params, and it takes none from the study.
    inherits: bool = True

    @property
    def origin(self) -> "PlannedArm":
        """The arm as it was given, before it was swept over a grid."""
        return self.swept_from or self

    def conf(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the params of the arm's runs: the study's `shared` ones, with the arm's on top."""
        return {**self.inherited_from(shared), **self.overrides}

    def inherited_from(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the study's params and options that apply to this arm."""
        taken = {key: value for key, value in shared.items() if self._inherits(key, value)}
        if self.mode.single_tenant and taken.get("models"):
            taken["models"] = taken["models"][:1]
        return taken

    def _inherits(self, key: str, value: object) -> bool:
        """Tell whether the study's value of a param or option applies to this arm."""
        if key in self.overrides or not self.inherits:
            return False
        if self.mode.single_tenant and key in ("tenants", "share", "load_split"):
            return False
        # An arm's own model or services take the place of the study's.
        if key == "services" and {"model", "models"} & self.overrides.keys():
            return False
        if key in SINGLE_LOAD_PARAMS and self.overrides.get("services"):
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
    """Return an arm for each of a suite's configurations in each execution mode, such as eager.

    The params that the user has `chosen` override the suite's.
    """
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
        replace(unshared_arm(catalogue, kind, site=site), name=f"control-{site}")
        for site, kind in kinds.items()
        if len(kinds) > 1 and site not in covered
    ]


def unshared_arm(catalogue: Catalogue, kind: DeviceKind, **settings: Any) -> PlannedArm:
    """Return an optional arm in which one tenant has a whole device of this kind."""
    return replace(arm_from(catalogue, _CONTROLS[kind] | settings), optional=True)


def with_names(arms: Sequence[PlannedArm], study_site: str) -> list[PlannedArm]:
    """Give each unnamed arm a name from its mode and overrides, and refuse a repeated name."""
    named = [replace(arm, name=arm.name or _name(arm, study_site)) for arm in arms]
    names = [canonical(arm.name) for arm in named]
    for arm in named:
        if names.count(canonical(arm.name)) > 1:
            raise InputError(f"modes: {arm.name} is listed twice")
    return named


def in_stored_order(values: Mapping[str, Any]) -> dict[str, Any]:
    """Sort a mapping's keys as Postgres's jsonb does: by length, and then alphabetically.

    An arm's name is built from these keys, and must not change once a DAG run's conf is stored.
    """
    return {key: values[key] for key in sorted(values, key=lambda key: (len(key), key))}


def name_part(key: str, value: object) -> str:
    """Return the part of an arm's name for one swept value, such as `tenants_2`."""
    items = value if isinstance(value, list) else [value]
    if key == "services":
        items = [_service_label(each) for each in items]
    elif key == "dataset" and isinstance(value, dict):
        items = [value["file"]] if value.get("file") else [f"{k}_{v}" for k, v in value.items()]
    words = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in items]
    text = "_".join([key, *(words or ["none"])]).lower()
    # Airflow refuses two dots in a run's id.
    return re.sub(r"([^\w.-]|\.\.)+", "_", text, flags=re.ASCII)


def _service_label(service: object) -> object:
    """Return the name, or else the model, of a service as the user has stated it."""
    return (service.get("name") or service.get("model")) if isinstance(service, dict) else service


def _name(arm: PlannedArm, study_site: str) -> str:
    overrides = {
        key: value for key, value in arm.overrides.items() if (key, value) != ("site", study_site)
    }
    words = [
        arm.mode.name,
        *(
            name_part(key, value) if key == "services" else f"{key}_{value}".lower()
            for key, value in in_stored_order(overrides).items()
        ),
    ]
    return re.sub(r"[^\w.-]+", "_", "-".join(words), flags=re.ASCII).strip("_")[:MAX_NAME_LENGTH]


class _Cell(NamedTuple):
    """One combination in a parameter grid: an arm, and one value of each swept param."""

    arm: PlannedArm
    values: dict[str, Any]

    def matches(self, wanted: Mapping[str, list[Any]]) -> bool:
        return all(self.values[key] in values for key, values in wanted.items())


@dataclass(frozen=True)
class Grid:
    """The arms of a study, and the values of each param (an axis) to sweep them over."""

    catalogue: Catalogue
    arms: Sequence[PlannedArm]
    axes: dict[str, list[Any]]

    @classmethod
    def of(
        cls, catalogue: Catalogue, arms: Sequence[PlannedArm], given: Mapping[str, Any]
    ) -> "Grid":
        """Build a grid from the param `grid`, and check its size and each of its values."""
        modes = [arm.mode for arm in arms]
        with _prefix_errors("grid"):
            if {"mode", "modes"} & {canonical(key) for key in given}:
                raise InputError("list the modes under `modes`; each is swept over the grid")
            matched = in_stored_order(match_keys("param", given, _sweepable(modes)))
            raw = {key: as_values(key, values) for key, values in matched.items()}
            _require_small(len(arms), raw)
            axes = {
                key: [_canonical_value(catalogue, modes, key, value) for value in values]
                for key, values in raw.items()
            }
            for key, values in axes.items():
                if repeated := [value for value in values if values.count(value) > 1]:
                    raise InputError(f"{key}: {repeated[0]} is listed twice")
        return cls(catalogue, arms, axes)

    def swept(self, include: Sequence[Filter], exclude: Sequence[Filter]) -> list[PlannedArm]:
        """Return an arm for each combination of grid values that the filters keep.

        A combination must match `include`, if that is given, and not `exclude`. Combinations that
        give the same arm are merged only after the filtering.
        """
        cells = list(self._cells())
        wanted = self._matched("include", include, cells) if include else set(range(len(cells)))
        kept = sorted(wanted - self._matched("exclude", exclude, cells))
        if not kept:
            raise InputError("exclude: no arm is left")
        distinct: dict[tuple[str, str], PlannedArm] = {}
        for arm, values in (cells[index] for index in kept):
            applied = arm.inherited_from({key: values[key] for key in self.axes})
            distinct.setdefault((arm.name, json.dumps(applied)), _swept_arm(arm, applied))
        if len(distinct) > MAX_ARMS:
            raise InputError(f"grid: it has {len(distinct)} arms; the limit is {MAX_ARMS}")
        return with_unique_names(list(distinct.values()))

    def _cells(self) -> Iterator[_Cell]:
        for arm in self.arms:
            with _prefix_errors(arm.name):
                fixed = {
                    key: self._canonical(key, arm.overrides[key])
                    for key in self.axes
                    if key in arm.overrides
                }
            fixed |= {"mode": arm.mode.name, "arm": arm.name}
            for values in product(*self.axes.values()):
                yield _Cell(arm, dict(zip(self.axes, values, strict=True)) | fixed)

    def _matched(self, param: str, filters: Sequence[Filter], cells: Sequence[_Cell]) -> set[int]:
        """Return the indexes of the grid's combinations that match any of the filters.

        It raises InputError if a filter matches none.
        """
        matched = set[int]()
        for given in filters:
            with _prefix_errors(param):
                wanted = self._read_filter(given, cells)
                found = {index for index, cell in enumerate(cells) if cell.matches(wanted)}
                if not wanted or not found:
                    raise InputError(f"{dict(given)!r:.200} matches no arm")
            matched |= found
        return matched

    def _read_filter(self, given: Filter, cells: Sequence[_Cell]) -> dict[str, list[Any]]:
        wanted = {}
        for key, listed in match_keys("key", given, ["mode", "arm", *self.axes]).items():
            if len(values := as_values(key, listed)) > MAX_VALUES:
                raise InputError(f"{key}: {len(values)} values; the limit is {MAX_VALUES}")
            wanted[key] = [self._canonical(key, value) for value in values]
            for value in wanted[key]:
                if not any(cell.values[key] == value for cell in cells):
                    raise InputError(f"no arm has {key} {value}")
        return wanted

    def _canonical(self, key: str, value: object) -> Any:
        if key == "mode":
            return self.catalogue.get(Mode, value).name
        if key == "arm":
            return match_name("arm", value, [arm.name for arm in self.arms])
        return _canonical_value(self.catalogue, [arm.mode for arm in self.arms], key, value)


def _sweepable(modes: Sequence[Mode]) -> set[str]:
    """Return the names of the params and options that a grid of these modes may sweep."""
    unused = frozenset() if any(mode.device_kind == "gpu" for mode in modes) else GPU_ONLY_PARAMS
    return {*RunParams.model_fields, *(name for mode in modes for name in mode.options)} - unused


def as_values(key: str, given: object) -> list[Any]:
    """Return the values given for a grid's param or filter as a list. `"2, 3"` gives two values.

    Each item is one value, even for a param that itself takes a list.
    """
    values = given if isinstance(given, list) else [given]
    if isinstance(given, str):
        if re.search(r"\d,\d", given) and not re.fullmatch(r"[1-9]\d?(,[1-9]\d?){2,}", given):
            raise InputError(
                f"{key}: {given!r:.80} may be one number or several; "
                "put a space after a list's commas"
            )
        values = [part for part in re.split(r"[,;\s]+", given) if part]
    if given is None or not values:
        raise InputError(f"{key}: no value is given")
    return values


def _canonical_value(catalogue: Catalogue, modes: Sequence[Mode], key: str, value: object) -> Any:
    """Check one value and return it as a run stores it, so that `Eager` is `eager` and "2" is 2."""
    if key == "site":
        return catalogue.get(Site, catalogue.site_name(value)).name
    if key == "model":
        return catalogue.model_name(value)
    is_option = any(key in mode.options for mode in modes)
    if key == "services" and not is_option:
        return [each.stated for each in given_services(catalogue, value)]
    if key in _TEMPLATES:
        return catalogue.get(_TEMPLATES[key], value).name
    if key in RunParams.model_fields and not is_option:
        plain = checked_param(key, value)
        if key == "models":
            return [catalogue.model_name(name) for name in plain]
        return catalogue.trace_name(plain) if key == "trace" and plain else plain
    refusals = []
    for option in (mode.options[key] for mode in modes if key in mode.options):
        try:
            return option.chosen(key, value)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def checked_param(key: str, value: object) -> Any:
    """Return the value of one param of a run in its stored form, or raise `InputError`."""
    return _model_of(key).parse({key: value}, "bad value").model_dump(mode="json")[key]


@cache
def _model_of(key: str) -> type[Model]:
    """Return a pydantic model with only the field `key` of `RunParams`, to check it alone."""
    field = RunParams.model_fields[key]
    alone: dict[str, Any] = {key: Annotated[field.annotation, field]}
    return create_model(key, __base__=Model, **alone)


@contextmanager
def _prefix_errors(param: str) -> Iterator[None]:
    """Put the param's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{param}: {error}") from None


def _require_small(arms: int, axes: Mapping[str, Sequence[object]]) -> None:
    sizes = [arms, *map(len, axes.values())]
    if (cells := math.prod(sizes)) > MAX_CELLS:
        raise InputError(
            f"its arms and values make {' x '.join(map(str, sizes))} = {cells} cells; "
            f"the limit is {MAX_CELLS}, before any filter"
        )
    for key, values in axes.items():
        if len(values) > MAX_VALUES:
            raise InputError(f"{key}: {len(values)} values; the limit is {MAX_VALUES}")


def _swept_arm(arm: PlannedArm, values: Mapping[str, Any]) -> PlannedArm:
    name = "-".join([arm.name, *(name_part(key, value) for key, value in values.items())])
    return replace(
        arm, overrides={**arm.overrides, **values}, name=name, swept_from=arm, swept=values
    )


def with_unique_names(arms: Sequence[PlannedArm]) -> list[PlannedArm]:
    """Drop repeated arms, and make the names of the rest unique.

    A name that is too long or already taken gets a hash of the arm's settings as its ending.
    """
    named: dict[str, PlannedArm] = {}
    for arm in arms:
        name, earlier = arm.name, named.get(canonical(arm.name))
        if earlier and (earlier.mode, earlier.overrides) == (arm.mode, arm.overrides):
            continue
        if earlier or len(name) > MAX_NAME_LENGTH:
            settings = json.dumps([name, arm.mode.name, arm.overrides], sort_keys=True, default=str)
            digest = hashlib.sha256(settings.encode()).hexdigest()[:8]
            name = f"{name[: MAX_NAME_LENGTH - len(digest) - 1]}-{digest}"
        named[canonical(name)] = replace(arm, name=name)
    return list(named.values())
