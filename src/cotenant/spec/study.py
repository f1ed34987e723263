"""The plan of a study: which runs, and in what order."""

import random
from collections.abc import Mapping
from typing import Any

from cotenant.errors import InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.identity import STUDY_DAG_ID, bench_dag_id
from cotenant.spec.params import EQUAL_SHARES, RunParams, StudyParams
from cotenant.spec.plan import plan_run, site_gap
from cotenant.spec.settings import resolve_params
from cotenant.spec.site import EMBEDDED_SITE, Site
from cotenant.spec.templates import Mode
from cotenant.spec.validation import Model, match_keys


def dag_ids(catalogue: Catalogue) -> list[str]:
    return [STUDY_DAG_ID, *(bench_dag_id(mode.name) for mode in catalogue.readable(Mode))]


class Slot(Model):
    """One run that a study will start."""

    position: int
    round: int
    mode: str
    conf: dict[str, Any]


class StudyPlan(Model):
    settings: dict[str, Any]
    slots: list[Slot]


def default_study_params(catalogue: Catalogue, site_name: str = EMBEDDED_SITE) -> StudyParams:
    """Every mode that the site can run, with the unshared one first, as the baseline."""
    modes = sorted(catalogue.readable(Mode), key=lambda mode: not mode.single_tenant)
    site = next((site for site in catalogue.readable(Site) if site.name == site_name), None)
    usable = [mode.name for mode in modes if site is None or not site_gap(site, mode)]
    if not usable:
        raise InputError(f"the site {site_name} can run none of the modes")
    return StudyParams(modes=usable, rounds=1)


def plan_study(catalogue: Catalogue, given: Mapping[str, Any]) -> StudyPlan:
    """Plans every arm now, so that a bad one is found before the first has used the device."""
    shared = match_keys("param", given, [*RunParams.model_fields, *StudyParams.model_fields])
    own = {key: shared.pop(key) for key in StudyParams.model_fields if key in shared}
    params = resolve_params(catalogue, None, shared)
    defaults = default_study_params(catalogue, params.site).model_dump()
    study = StudyParams.parse(defaults | own, "bad param")

    confs: dict[str, dict[str, Any]] = {}
    for mode in (catalogue.get(Mode, name) for name in study.modes):
        if mode.name in confs:
            raise InputError(f"modes: {mode.name} is listed twice")
        conf = _arm_conf(mode, params)
        plan_run(catalogue, mode.name, conf)
        confs[mode.name] = conf

    # A fresh order in each round, so that drift over time favours no mode.
    shuffler = random.Random(params.seed)
    rounds = range(1, study.rounds + 1)
    order = [
        (number, name) for number in rounds for name in shuffler.sample(list(confs), len(confs))
    ]
    return StudyPlan(
        settings=params.model_dump() | {"modes": list(confs), "rounds": study.rounds},
        slots=[
            Slot(position=position, round=number, mode=name, conf=confs[name])
            for position, (number, name) in enumerate(order, start=1)
        ],
    )


def _arm_conf(mode: Mode, params: RunParams) -> dict[str, Any]:
    conf = params.model_dump()
    return conf | {"tenants": 1, "share": EQUAL_SHARES} if mode.single_tenant else conf
