"""A study's arms, before it is known which of them can run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cotenant.errors import InputError
from cotenant.spec.arms import (
    PER_TENANT_PARAMS,
    Arm,
    arm_from,
    controls_for,
    suite_arms,
    with_names,
)
from cotenant.spec.axes import as_values
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.grid import Grid
from cotenant.spec.params import RunParams
from cotenant.spec.plan import site_gap
from cotenant.spec.settings import default_site, resolve_params, split_options, usual_sites
from cotenant.spec.study_params import StudyParams
from cotenant.spec.templates import Mode, Suite
from cotenant.spec.validation import canonical, match_keys

DEFAULT_ROUNDS = 1
# The params that hold a load on the whole device.
_LOADS = {"concurrency", "rates"}


class Outline(NamedTuple):
    arms: list[Arm]
    params: RunParams
    study: StudyParams
    # Only the params that were given: an arm with its own model or site has defaults of its own.
    chosen: dict[str, Any]
    own: dict[str, Any]

    def conf(self, catalogue: Catalogue, arm: Arm) -> dict[str, Any]:
        """The params of the arm's runs."""
        conf = arm.conf(self.chosen)
        if self.study.load_per == "device":
            return conf
        params = resolve_params(catalogue, arm.mode, split_options(arm.mode, conf)[0])
        if params.trace:
            raise InputError("trace: it is a whole device's load, and cannot be each tenant's")
        # An open loop's concurrency only sizes the servers: the suite's is for the whole device.
        loads = _LOADS if params.arrival == "closed" or "concurrency" in conf else {"rates"}
        return conf | {
            key: [round(level * params.tenants, 9) for level in levels]
            for key, levels in params.model_dump(include=loads).items()
        }


def default_study_params(catalogue: Catalogue, site_name: str | None = None) -> StudyParams:
    """Every mode that the site can run, with the unshared one first, as the baseline."""
    site_name = site_name or usual_sites(catalogue, None)[0]
    site = catalogue.site_if_known(site_name)
    usable = [
        mode.name
        for mode in sorted(catalogue.readable(Mode), key=lambda mode: not mode.single_tenant)
        if (not site_gap(site, mode) if site else mode.device_kind == "cpu")
    ]
    if not usable:
        raise InputError(f"the site {site_name} can run none of the modes")
    return StudyParams(modes=usable, rounds=DEFAULT_ROUNDS)


def outline_study(catalogue: Catalogue, given: Mapping[str, Any]) -> Outline:
    shared = match_keys("param", given, [*RunParams.model_fields, *StudyParams.model_fields])
    own = {key: shared.pop(key) for key in StudyParams.model_fields if key in shared}
    study = StudyParams.parse(default_study_params(catalogue).model_dump() | own, "bad param")
    axes = {canonical(key): values for key, values in study.grid.items()}
    # The form sends a site, chosen or not.
    if both := sorted(axes.keys() & shared.keys() - {"site"}):
        raise InputError(f"{both[0]} is given both as a param and in the grid; leave one out")
    named = [*({"mode": name} for name in study.modes if "modes" in own), *study.arms]
    arms = [arm_from(catalogue, each) for each in named]
    if "site" in axes:
        shared["site"] = as_values("grid: site", axes["site"])[0]
    if arms and "site" not in shared:
        shared["site"] = arms[0].own.get("site") or default_site(
            catalogue, arms[0].mode.device_kind
        )
    # An arrival is refused without these, which the grid may be what gives.
    swept_load = {key: as_values(key, axes[key])[0] for key in ("rates", "trace") if key in axes}
    params = resolve_params(catalogue, None, shared | swept_load)
    chosen = params.model_dump(include={*shared, "site"})
    arms = with_names(arms or _implied_arms(catalogue, params, chosen | axes), params.site)
    grid = study.grid
    if study.max_tenants:
        _require_searchable(chosen, axes, own, study)
        study = study.model_copy(update={"load_per": "tenant"})
        grid = grid | {"tenants": list(range(1, study.max_tenants + 1))}
    arms = Grid.of(catalogue, arms, grid).swept(study.include, study.exclude)
    arms = with_names([*arms, *controls_for(catalogue, arms, params.site)], params.site)
    return Outline(arms, params, study, chosen, study.model_dump(include={*own, "rounds"}))


def _implied_arms(catalogue: Catalogue, params: RunParams, chosen: Mapping[str, Any]) -> list[Arm]:
    if (suite := catalogue.get(Suite, params.suite)).arms:
        return suite_arms(catalogue, suite, chosen)
    modes = default_study_params(catalogue, params.site).modes
    # Which GPU modes a site can run shows only on its cluster. A CPU site's file says it all.
    found = [catalogue.get(Mode, name) for name in modes]
    return [Arm(mode, optional=mode.device_kind == "gpu") for mode in found]


def _require_searchable(
    chosen: Mapping[str, Any], axes: Mapping[str, Any], own: Mapping[str, Any], study: StudyParams
) -> None:
    if "tenants" in chosen or "tenants" in axes:
        raise InputError("max_tenants searches for the number of tenants; leave `tenants` out")
    if "load_per" in own and study.load_per == "device":
        raise InputError("max_tenants gives each tenant the same load; leave `load_per` out")
    for key in PER_TENANT_PARAMS:
        values = [chosen.get(key), *(as_values(key, axes[key]) if key in axes else [])]
        if any(isinstance(value, list) and value for value in values):
            raise InputError(f"max_tenants: a list under `{key}` fixes the number of tenants")
