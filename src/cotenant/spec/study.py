"""The plan of a study: which runs, and in what order."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import Field

from cotenant.errors import InputError
from cotenant.spec.arms import Arm, arm_from, controls_for, suite_arms, with_names
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.identity import JANITOR_DAG_ID, STUDY_DAG_ID, bench_dag_id
from cotenant.spec.params import RunParams
from cotenant.spec.plan import RunPlan, plan_run, site_gap
from cotenant.spec.settings import default_site, resolve_params, usual_sites
from cotenant.spec.study_params import DEFAULT_MARGIN_PCT, StudyParams
from cotenant.spec.templates import Mode, Suite
from cotenant.spec.validation import Model, match_keys, match_name

# Why a run cannot go ahead on its cluster; nothing if it can.
FindGaps = Callable[[RunPlan], Sequence[str]]


def dag_ids(catalogue: Catalogue) -> list[str]:
    benchmarks = [bench_dag_id(mode.name) for mode in catalogue.readable(Mode)]
    return [STUDY_DAG_ID, *benchmarks, JANITOR_DAG_ID]


class Slot(Model):
    """One run that a study will start."""

    position: int
    round: int
    arm: str
    mode: str
    conf: dict[str, Any]


class StudyPlan(Model):
    settings: dict[str, Any]
    slots: list[Slot]
    retries: int = 0
    # Arms that nobody named and that the site cannot run, each with the reason.
    skipped: dict[str, str] = Field(default_factory=dict)
    # The params that were given, in their plain form.
    conf: dict[str, Any] = Field(default_factory=dict)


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
    return StudyParams(modes=usable, rounds=1)


class Outline(NamedTuple):
    """A study's arms, before it is known which of them can run."""

    arms: list[Arm]
    params: RunParams
    # Only the params that were given: an arm with its own model or site has defaults of its own.
    chosen: dict[str, Any]
    own: dict[str, Any]


def outline_study(catalogue: Catalogue, given: Mapping[str, Any]) -> Outline:
    shared = match_keys("param", given, [*RunParams.model_fields, *StudyParams.model_fields])
    own = {key: shared.pop(key) for key in StudyParams.model_fields if key in shared}
    study = StudyParams.parse(default_study_params(catalogue).model_dump() | own, "bad param")
    named = [*({"mode": name} for name in study.modes if "modes" in own), *study.arms]
    arms = [arm_from(catalogue, each) for each in named]
    if arms and "site" not in shared:
        shared["site"] = arms[0].own.get("site") or default_site(
            catalogue, arms[0].mode.device_kind
        )
    params = resolve_params(catalogue, None, shared)
    chosen = params.model_dump(include={*shared, "site"})
    arms = arms or _implied_arms(catalogue, params, chosen)
    arms = with_names([*arms, *controls_for(catalogue, arms, params.site)], params.site)
    return Outline(arms, params, chosen, study.model_dump(include={*own, "rounds"}))


def plan_study(
    catalogue: Catalogue, given: Mapping[str, Any], find_gaps: FindGaps = lambda _: ()
) -> StudyPlan:
    """Plans every arm now, so that a bad one is found before the first has used the device."""
    arms, params, chosen, own = outline_study(catalogue, given)
    plans, skipped = _plan_arms(catalogue, arms, chosen, find_gaps)
    # A fresh order in each round, so that drift over time favours no mode.
    shuffler = random.Random(params.seed)
    rounds = range(1, own["rounds"] + 1)
    order = [
        (number, name) for number in rounds for name in shuffler.sample(list(plans), len(plans))
    ]
    kind = next(iter(plans.values())).mode.device_kind
    modes = [plan.mode.name for plan in plans.values()]
    listed = {} if list(plans) == modes else {"arms": list(plans)}
    judged = {
        "baseline": _baseline(own.get("baseline", []), plans, skipped),
        "margin_pct": own.get("margin_pct", DEFAULT_MARGIN_PCT),
    }
    return StudyPlan(
        settings=params.for_kind(kind)
        | {"modes": modes, **listed, "rounds": own["rounds"], **judged},
        slots=[
            Slot(
                position=position,
                round=number,
                arm=name,
                mode=plans[name].mode.name,
                conf=plans[name].settings,
            )
            for position, (number, name) in enumerate(order, start=1)
        ],
        retries=own.get("retries", 0),
        skipped=skipped,
        conf=chosen | own,
    )


def _baseline(
    given: Sequence[str], plans: Mapping[str, RunPlan], skipped: Mapping[str, str]
) -> list[str]:
    """A mode's name stands for its first arm."""
    arm_of = {plan.mode.name: arm for arm, plan in reversed([*plans.items()])}
    arm_of |= {arm: arm for arm in plans}
    names = [match_name("baseline", each, {*arm_of, *skipped}) for each in given]
    for name in names:
        if name not in arm_of:
            raise InputError(f"baseline: {name} cannot run: {skipped[name]}")
    return list(dict.fromkeys(arm_of[name] for name in names))


def _implied_arms(catalogue: Catalogue, params: RunParams, chosen: Mapping[str, Any]) -> list[Arm]:
    if (suite := catalogue.get(Suite, params.suite)).arms:
        return suite_arms(catalogue, suite, chosen)
    modes = default_study_params(catalogue, params.site).modes
    # Which GPU modes a site can run shows only on its cluster. A CPU site's file says it all.
    found = [catalogue.get(Mode, name) for name in modes]
    return [Arm(mode, optional=mode.device_kind == "gpu") for mode in found]


def _plan_arms(
    catalogue: Catalogue, arms: Sequence[Arm], chosen: Mapping[str, Any], find_gaps: FindGaps
) -> tuple[dict[str, RunPlan], dict[str, str]]:
    plans, skipped = {}, {}
    for arm in arms:
        try:
            plan = plan_run(catalogue, arm.mode.name, arm.conf(chosen))
            if gaps := find_gaps(plan):
                raise InputError(f"the site {plan.site.name} cannot run it: {'; '.join(gaps)}")
            plans[arm.name] = plan
        except InputError as error:
            if not arm.optional:
                raise InputError(f"{arm.name}: {error}") from None
            skipped[arm.name] = str(error)
    if not plans:
        reasons = dict.fromkeys(skipped.values())
        raise InputError(f"none of {', '.join(skipped)} can run: {' | '.join(reasons)}")
    if len({plan.mode.device_kind for plan in plans.values()}) > 1:
        raise InputError("a study cannot compare CPU modes with GPU modes")
    return plans, skipped
