"""The tasks of the sweep DAGs. They share nothing but the warehouse."""

import logging
from collections.abc import Sequence
from contextlib import closing

from airflow.sdk import Context, conf, get_current_context

from cotenant.common.errors import CotenantError
from cotenant.common.tables.table import InputFile
from cotenant.config.site import Site
from cotenant.orchestration import services
from cotenant.orchestration.resuming import attended, ending_of
from cotenant.orchestration.task_context import fail_without_retry, given_params
from cotenant.orchestration.tasks import validating
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.params import SweepRequest, find_input, input_folders
from cotenant.planning.simulations import Sources, plan_sweep
from cotenant.planning.steps import Batch, deal, run_batch
from cotenant.planning.store.simulations import SimulationRow

logger = logging.getLogger(__name__)


def validate_sweep() -> list[list[int]]:
    """Returns each batch's arguments. Run again, it keeps the input that it first stored."""
    context = get_current_context()
    run, row = context["dag_run"], _row(context)
    with validating(context):
        given = given_params(context)
        request = SweepRequest.parse(run.dag_id, given)
        if (cases := row.reopen()) is None:
            planned, sweep = plan_sweep(request, Sources(_read_file, _read_site, _read_behaviours))
            for note in planned.notes:
                logger.warning("%s", note)
            cases = len(sweep.cases)
            row.open(planned, cases, run.dag_id, run.run_id)
    most = min(request.params.batches, conf.getint("core", "max_map_length", fallback=1024))
    batches = deal(cases, most, request.params.workers)
    logger.info("%d cases in %d batches", cases, len(batches))
    return [list(batch) for batch in batches]


def simulate(*batch: int) -> None:
    with attended(context := get_current_context()):
        run_batch(_row(context), Batch(*batch))


def conclude_sweep() -> None:
    context = get_current_context()
    with fail_without_retry():
        stopped = ending_of(context).stopped
        if failure := _row(context).close(stopped):
            raise CotenantError(failure if stopped else f"The sweep failed: {failure}")


def _row(context: Context) -> SimulationRow:
    return SimulationRow(services.connect_warehouse(), services.dag_run_uuid(context))


def _read_file(param: str, name: str) -> InputFile:
    folders = input_folders(conf.get("cotenant", "input_folders", fallback="") or "")
    return InputFile.read(find_input(param, name, folders))._replace(name=name)


def _read_site(name: str) -> InputFile:
    from cotenant.planning.stranded.live import take_snapshot

    site = services.catalogue().get(Site, name)
    return take_snapshot(services.connect_cluster(site), f"the cluster of the site {site.name}")


def _read_behaviours(modes: Sequence[str], study: str | None) -> dict[str, Behaviour]:
    from cotenant.planning.store.measurements import read_behaviours

    with closing(services.open_warehouse()) as connection:
        return read_behaviours(connection, modes, study)
