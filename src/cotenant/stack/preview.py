"""What triggering a DAG would do, worked out without Airflow.

Checks a sweep's params as its first task will, and hands the embedded Airflow its files.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from sqlalchemy.exc import DBAPIError

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.estimate import Estimate, StartUp, estimate_run
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import CotenantError
from cotenant.common.files import write_whole
from cotenant.common.tables.table import InputFile
from cotenant.common.validation import match_keys, match_name
from cotenant.config.identity import JANITOR_DAG_ID, STUDY_DAG_ID, mode_of
from cotenant.config.site import Site
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.params import SweepRequest, find_input, input_folders, own_input_folder
from cotenant.planning.simulations import Sources, plan_sweep
from cotenant.planning.sweep import Simulation
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.services import analyst_url
from cotenant.study.plan.build import StudyPlan, dag_ids, plan_study
from cotenant.study.plan.estimate import estimate_study
from cotenant.study.store.studies import earlier_start_ups
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.reading import connect


class Turn(NamedTuple):
    """A run, or a search, whose tenants are not known yet."""

    round: int | None
    arm: str
    mode: str
    tenants: int | None
    estimate: Estimate


class Preview(NamedTuple):
    dag_id: str
    conf: dict[str, Any]
    turns: list[Turn]
    skipped: Mapping[str, str] = {}
    plans: Sequence[RunPlan] = ()


def preview(dag: str, given: Mapping[str, Any]) -> Preview:
    """Validates too, so that a mistake is answered at once and leaves no failed run."""
    catalogue = catalogue_with_connections()
    dag_id = match_name("DAG", dag, dag_ids(catalogue))
    if dag_id == JANITOR_DAG_ID:
        return Preview(dag_id, match_keys("param", given, []), [])
    if dag_id == STUDY_DAG_ID:
        study = plan_study(catalogue, given)
        return Preview(dag_id, study.conf, _turns(study), study.skipped, [*study.plans.values()])
    plan = plan_run(catalogue, mode_of(dag_id), given)
    estimate = estimate_run(plan, _earlier([plan]))
    turn = Turn(None, plan.mode.name, plan.mode.name, plan.params.tenants, estimate)
    return Preview(dag_id, plan.settings, [turn], plans=[plan])


def _turns(study: StudyPlan) -> list[Turn]:
    tenants = {arm: plan.params.tenants for arm, plan in study.plans.items()}
    return [
        Turn(slot.round, slot.arm, slot.mode, tenants.get(slot.arm), estimate)
        for slot, estimate in estimate_study(study, _earlier(study.plans.values()))
    ]


def _earlier(plans: Iterable[RunPlan]) -> list[StartUp]:
    """None without a warehouse, and the estimate then says that its start-up is assumed."""
    try:
        return earlier_start_ups(engine_at(analyst_url()), plans)
    except (CotenantError, DBAPIError):
        return []


_COPIES = "copies"
# Only a run's first task reads them.
_KEPT_S = 7 * 24 * 3600


class SweepPreview(NamedTuple):
    request: SweepRequest
    planned: Simulation
    cases: int

    @property
    def batches(self) -> int:
        return min(self.cases, self.request.params.batches)

    def hand_over(self) -> dict[str, Any]:
        """The run's conf, which names a copy of each file that lies outside the input folders."""
        conf = self.request.conf
        _remove_old_copies()
        for param, names in self.request.params.files.items():
            if conf.get(param):
                files = zip(names, self.planned.inputs[param], strict=True)
                copies = [_copy(file) if _is_here(name) else name for name, file in files]
                conf[param] = copies if isinstance(conf[param], list) else copies[0]
        return conf


def preview_sweep(dag_id: str, given: Mapping[str, Any]) -> SweepPreview:
    request = SweepRequest.parse(dag_id, given)
    planned, sweep = plan_sweep(request, Sources(_read_file, _read_site, _read_behaviours))
    return SweepPreview(request, planned, len(sweep.cases))


def _is_here(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - these never raise.


def _read_file(param: str, name: str) -> InputFile:
    """A path of the user's own comes before a name in an input folder."""
    if _is_here(name):
        path = Path(name).expanduser()
    else:
        path = find_input(param, name, [Path.cwd(), *input_folders()])
    return InputFile.read(path)._replace(name=name)


def _read_site(name: str) -> InputFile:
    from cotenant.planning.stranded.live import take_snapshot
    from cotenant.stack.clusters import cluster_of

    site = catalogue_with_connections().get(Site, name)
    return take_snapshot(cluster_of(site), f"the cluster of the site {site.name}")


def _read_behaviours(modes: Sequence[str], study: str | None) -> dict[str, Behaviour]:
    from cotenant.planning.store.measurements import read_behaviours

    with connect(analyst_url()) as connection:
        return read_behaviours(connection, modes, study)


def _copy(file: InputFile) -> str:
    digest = hashlib.sha256(file.content).hexdigest()[:12]
    name = PurePath(_COPIES, digest, PurePath(file.name).name)
    path = own_input_folder() / name
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whole or not at all: an earlier run may be reading the same file.
    write_whole(path, file.content)
    return str(name)


def _remove_old_copies() -> None:
    for folder in (own_input_folder() / _COPIES).glob("*"):
        if time.time() - folder.stat().st_mtime > _KEPT_S:
            shutil.rmtree(folder, ignore_errors=True)
