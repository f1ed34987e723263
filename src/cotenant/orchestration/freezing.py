"""Freezes a study, a lone run or a node job when it starts, so that no later edit can reach it.

The first `validate` stores the plans, traces and pod programs in the warehouse, and every later
task, retry and resume reads those. A study's run is found by its DAG run's id, so nothing in its
conf can stand in for a template. Private values go to an Airflow Variable, which is encrypted.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from airflow.sdk import Context
from pydantic import BaseModel
from sqlalchemy import Engine

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.config.catalogue import Catalogue
from cotenant.config.job_plans import JobPlan
from cotenant.config.secrets import private_values_in, redacted
from cotenant.config.site import Site
from cotenant.jobs.frozen_files import (
    PROGRAMS_FOLDER,
    FrozenFiles,
    PlaceInStudy,
    files_named,
    place_in_study,
)
from cotenant.jobs.janitor import Unfinished
from cotenant.kube.node.choice import require_chosen_node
from cotenant.kube.programs import pod_programs
from cotenant.orchestration import services
from cotenant.orchestration.modes import KEPT_S, keep_modes, release_modes
from cotenant.study.plan.build import StudyPlan, in_round

P = TypeVar("P", bound=BaseModel)
J = TypeVar("J", bound=JobPlan)

_PLAN = "plan.json"
_ARMS = "arms/"
_ARM_ORDER = "arms.json"
_SITES = "sites/"
# By site, the labels that chose its node.
_NODE_LABELS = "node-labels.json"
# When the owner's Variable of private values was written. The file is deleted with the Variable.
_VARIABLE_TIME = "variable-written-at"


def frozen_study(context: Context, make: Callable[[Catalogue], StudyPlan]) -> StudyPlan:
    """Return the study's plan without its private values. Only the first call makes it."""
    files = _own_files(context)
    if (study := _read(files, _PLAN, StudyPlan)) is None:
        catalogue = services.catalogue()
        study = make(catalogue)
        plans = {arm: redacted(plan) for arm, plan in study.plans.items()}
        own = {f"{_ARMS}{arm}": _encoded(plan) for arm, plan in plans.items()}
        own[_PLAN] = _encoded(study.model_copy(update={"plans": {}}))
        own[_NODE_LABELS] = json.dumps(catalogue.node_selectors()).encode()
        own[_ARM_ORDER] = json.dumps(list(plans)).encode()
        own |= {f"{_SITES}{plan.site.name}": _encoded(plan.site) for plan in plans.values()}
        _freeze(files, own | _traces(catalogue, plans.values()), study.plans.values())
    else:
        stored = files.read_folder(_ARMS)
        arms = json.loads(files.read(_ARM_ORDER) or "[]")
        plans = {arm: RunPlan.model_validate(json.loads(stored[arm])) for arm in arms}
    keep_modes(files.owner_id, {plan.mode.name: plan.mode for plan in plans.values()}.values())
    return study.model_copy(update={"plans": plans})


def frozen_run(context: Context, make: Callable[[Catalogue], RunPlan]) -> RunPlan:
    """Return the run's plan without its private values: its study's, or else its own first one."""
    files, dag_run = _own_files(context), context["dag_run"]
    place = place_in_study(files.engine, dag_run.dag_id, dag_run.run_id)
    if place and (plan := _plan_in_study(FrozenFiles(files.engine, place.study_id), place)):
        keep_modes(place.study_id, [plan.mode])
        return plan
    if (plan := _read(files, _PLAN, RunPlan)) is None:
        catalogue = services.catalogue()
        plain = make(catalogue)
        plan = redacted(plain)
        _freeze(files, {_PLAN: _encoded(plan)} | _traces(catalogue, [plan]), [plain])
    keep_modes(files.owner_id, [plan.mode])
    return plan


def frozen_job(context: Context, plan_type: type[J], make: Callable[[Catalogue], J]) -> J:
    """Return the node job's plan without its private values. Only the first call makes it."""
    files = _own_files(context)
    if (plan := _read(files, _PLAN, plan_type)) is None:
        plain = make(services.catalogue())
        plan = redacted(plain)
        _freeze(files, {_PLAN: _encoded(plan)}, [plain])
    return plan


def frozen_site(context: Context, name: str) -> Site:
    """Return one of a study's sites as the study was planned with it."""
    site = _read(_own_files(context), f"{_SITES}{name}", Site)
    return site or services.catalogue().get(Site, name)


def release_frozen(context: Context) -> None:
    """Delete what only a resume would need, once a study, a lone run or a job has succeeded."""
    files = _own_files(context)
    release_modes(files.owner_id)
    if files.read(_VARIABLE_TIME):
        _forget_private_values(files)


def _forget_private_values(files: FrozenFiles) -> None:
    services.forget_private_values(files.owner_id)
    files.delete(_VARIABLE_TIME)


def _forget_old_private_values(engine: Engine) -> None:
    """Delete the Variables of work that failed or was stopped long ago, and was never resumed."""
    unfinished = Unfinished(engine)
    running = {row[0] for row in (*unfinished.studies(), *unfinished.runs(), *unfinished.jobs())}
    for owner_id, written_at in files_named(engine, _VARIABLE_TIME).items():
        if time.time() - float(written_at) > KEPT_S and owner_id not in running:
            _forget_private_values(FrozenFiles(engine, owner_id))


def _plan_in_study(files: FrozenFiles, place: PlaceInStudy) -> RunPlan | None:
    if (plan := _read(files, f"{_ARMS}{place.arm}", RunPlan)) is None:
        return None
    site = plan.site
    services.require_one_context(site.kubernetes_conn_id)
    if labels := json.loads(files.read(_NODE_LABELS) or "{}").get(site.name):
        require_chosen_node(services.connect_cluster(site), site.node, labels)
    return in_round(plan, place.round)


def _freeze(files: FrozenFiles, own: Mapping[str, bytes], plans: Iterable[BaseModel]) -> None:
    """Store `own` and the pod programs, after the private values that `plans` still hold."""
    programs = pod_programs(with_nvml=True)
    kept = {f"{PROGRAMS_FOLDER}{name}": text.encode() for name, text in programs.items()}
    if values := {mark: value for plan in plans for mark, value in private_values_in(plan).items()}:
        services.keep_private_values(files.owner_id, values)
        kept[_VARIABLE_TIME] = str(time.time()).encode()
    files.write(kept | dict(own))
    _forget_old_private_values(files.engine)


def _traces(catalogue: Catalogue, plans: Iterable[RunPlan]) -> dict[str, bytes]:
    traces = (plan.trace for plan in plans if plan.trace)
    return {trace.file_name: catalogue.trace(trace.name).content for trace in traces}


def _own_files(context: Context) -> FrozenFiles:
    return FrozenFiles(services.connect_warehouse(), services.dag_run_uuid(context))


def _read(files: FrozenFiles, name: str, model: type[P]) -> P | None:
    content = files.read(name)
    return None if content is None else model.model_validate(json.loads(content))


def _encoded(model: BaseModel) -> bytes:
    return model.model_dump_json().encode()
