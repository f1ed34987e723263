"""The plugin's routes. Airflow gives a plugin's app no authentication, so we ask for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Annotated, Any, Literal
from uuid import UUID

import psycopg
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.models import DagRun
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from cotenant.common.errors import InputError
from cotenant.config.identity import STUDY_DAG_ID, SWEEP_DAG_IDS, is_benchmark
from cotenant.config.job_plans import JOB_KINDS
from cotenant.jobs import store as node_job_queries
from cotenant.orchestration import services
from cotenant.orchestration.reports import JobReport, job_report
from cotenant.planning.report.page import simulation_page
from cotenant.planning.report.report import SimulationReport
from cotenant.planning.store import simulations as simulation_queries
from cotenant.reporting.formats import csv_text, json_text
from cotenant.reporting.pages import CONTENT_POLICY, list_page, message_page
from cotenant.study.report import report as queries
from cotenant.study.report.page import report_page
from cotenant.study.report.report import Report
from cotenant.warehouse.reading import Reader, anything_in

Row = Mapping[str, Any]
AnyReport = Report | SimulationReport | JobReport
_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LISTED = (
    *("id", "kind", "name", "status", "origin", "device_kind", "arms", "rounds", "started_at"),
    *("models", "headlines", "caveats"),
)
_SIMULATIONS_LISTED = (
    *("id", "kind", "status", "origin", "device_kind", "modes"),
    *("planned_cases", "stored_cases", "started_at"),
)
_JOBS_LISTED = ("id", "kind", "status", "origin", "device_kind", "site", "node", "started_at")
_NO_PAGE = "There is no such page."
_NO_DAG_RUN = "This DAG has no such run."

app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)


class Viewer:
    """What the user who is logged in may see, by Airflow's own rule for reading a DAG's runs."""

    def __init__(self, request: Request, user: GetUserDep) -> None:
        self.request, self._user = request, user
        self.base: str = request.scope["root_path"]
        self.may_read = cache(self._may_read)

    def may_see(self, subject: Row) -> bool:
        """A study shows its runs. What was imported has no DAG, and counts as a study."""
        return all(map(self.may_read, [subject["dag_id"], *(subject["dag_ids"] or [])]))

    def _may_read(self, dag_id: str) -> bool:
        try:
            requires_access_dag("GET", DagAccessEntity.RUN, dag_id)(self.request, self._user)
        except HTTPException:
            return False
        return True


def _warehouse() -> Iterator[Reader]:
    try:
        connection = services.open_warehouse()
    except (psycopg.Error, AirflowNotFoundException) as error:
        raise HTTPException(503, "The warehouse cannot be reached.") from error
    with closing(connection):
        # So that all the tables of one page show the same moment.
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.read_only = True
        yield connection


ReaderDep = Annotated[Viewer, Depends()]
WarehouseDep = Annotated[Reader, Depends(_warehouse)]


def _subjects(viewer: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(viewer.may_see, queries.list_subjects(warehouse)))


def _simulations(viewer: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(viewer.may_see, simulation_queries.list_simulations(warehouse)))


def _jobs(viewer: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(viewer.may_see, node_job_queries.list_jobs(warehouse)))


def _subject_id(subject_id: str, warehouse: WarehouseDep) -> UUID:
    """Take whatever a command takes for an id. One that names nothing is refused by `_report`."""
    with suppress(ValueError):
        return UUID(subject_id)
    # The error for an ambiguous one would list results that the user may not be allowed to see.
    with suppress(InputError):
        return anything_in(warehouse, subject_id) or UUID(int=0)
    raise HTTPException(404, "Several results go by this name or these digits. Give a whole id.")


SubjectDep = Annotated[UUID, Depends(_subject_id)]


def _report(found: SubjectDep, viewer: ReaderDep, warehouse: WarehouseDep) -> AnyReport:
    simulation = simulation_queries.describe_simulation(warehouse, found)
    job = node_job_queries.describe_job(warehouse, found)
    subject = simulation or job or queries.describe_subject(warehouse, found)
    if not viewer.may_see(subject or {"dag_id": STUDY_DAG_ID, "dag_ids": []}):
        raise HTTPException(403, "You may not read the DAGs of this result.")
    if subject is None:
        raise HTTPException(404, "There is no such study, run, simulation or job.")
    if simulation:
        return SimulationReport.of(warehouse, found)
    if job:
        return job_report(warehouse, job)
    return Report.of(warehouse, found, viewer.request.query_params)


SubjectsDep = Annotated[list[Row], Depends(_subjects)]
SimulationsDep = Annotated[list[Row], Depends(_simulations)]
JobsDep = Annotated[list[Row], Depends(_jobs)]
ReportDep = Annotated[AnyReport, Depends(_report)]


@app.get("/")
def studies(
    subjects: SubjectsDep, simulations: SimulationsDep, jobs: JobsDep, viewer: ReaderDep
) -> Response:
    return _html(list_page(subjects, simulations, viewer.base, jobs))


@app.get("/studies.{form}")
def studies_as_data(form: Literal["csv", "json"], subjects: SubjectsDep) -> Response:
    return _rows([{key: each[key] for key in _LISTED} for each in subjects], form)


@app.get("/simulations.{form}")
def simulations_as_data(form: Literal["csv", "json"], simulations: SimulationsDep) -> Response:
    return _rows([{key: each[key] for key in _SIMULATIONS_LISTED} for each in simulations], form)


@app.get("/jobs.{form}")
def jobs_as_data(form: Literal["csv", "json"], jobs: JobsDep) -> Response:
    return _rows([{key: each[key] for key in _JOBS_LISTED} for each in jobs], form)


@app.get("/reports/{subject_id}")
def report_view(report: ReportDep, viewer: ReaderDep) -> Response:
    return _html(_page(report, viewer, viewer.base, viewer.request.url.query))


@app.get("/reports/{subject_id}/report.html")
def report_file(found: SubjectDep, report: ReportDep, viewer: ReaderDep) -> Response:
    name = f"cotenant-{found.hex[:8]}.html"
    headers = _HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return HTMLResponse(_page(report, viewer), headers=headers)


@app.get("/reports/{subject_id}/report.json")
def report_as_data(report: ReportDep) -> Response:
    return Response(json_text(report.as_data()), media_type="application/json", headers=_HEADERS)


@app.get("/reports/{subject_id}/{table}.{form}")
def report_table(table: str, form: Literal["csv", "json"], report: ReportDep) -> Response:
    return _rows(report.table(table), form)


@app.get("/dags/{dag_id}/runs/{dag_run_id:path}")
def report_of_dag_run(
    dag_id: str, dag_run_id: str, viewer: ReaderDep, warehouse: WarehouseDep
) -> Response:
    """A run's id may hold slashes, and may be followed by the name of a file of its report."""
    if not viewer.may_read(dag_id):
        raise HTTPException(403, "You may not read this DAG.")
    if "\0" in dag_id + dag_run_id:
        raise HTTPException(404, _NO_DAG_RUN)
    for own_id, file in ((dag_run_id, ""), dag_run_id.rpartition("/")[::2]):
        if found := _subject_of(warehouse, dag_id, own_id):
            return _file_of(found, file, _report(found, viewer, warehouse), viewer)
    if _asks_for_data(viewer.request):
        raise HTTPException(404, "No run of this DAG with this id has stored results.")
    return _without_results(dag_id, dag_run_id.removesuffix("/"), viewer.base)


def _file_of(found: UUID, file: str, report: AnyReport, viewer: Viewer) -> Response:
    table, _, form = file.rpartition(".")
    if not file:
        return report_view(report, viewer)
    if file == "report.html":
        return report_file(found, report, viewer)
    if file == "report.json":
        return report_as_data(report)
    if form not in ("csv", "json"):
        raise HTTPException(404, _NO_PAGE)
    return _rows(report.table(table), form)


def _subject_of(warehouse: Reader, dag_id: str, dag_run_id: str) -> UUID | None:
    if dag_id in SWEEP_DAG_IDS:
        return simulation_queries.simulation_of_dag_run(warehouse, dag_id, dag_run_id)
    if dag_id in JOB_KINDS:
        return node_job_queries.job_of_dag_run(warehouse, dag_id, dag_run_id)
    return (
        queries.subject_of_dag_run(warehouse, dag_id, dag_run_id) if is_benchmark(dag_id) else None
    )


def _without_results(dag_id: str, dag_run_id: str, base: str) -> Response:
    """Say why a DAG run has no report. The status is 200 only if Airflow knows the run."""
    try:
        with create_session() as session:
            state = session.scalar(select(DagRun.state).filter_by(dag_id=dag_id, run_id=dag_run_id))
    except SQLAlchemyError:
        text = "Nothing is stored under this id, and Airflow's database does not answer."
        return _html(message_page("No results yet", text, base, refresh=True), 404)
    if state is None:
        raise HTTPException(404, _NO_DAG_RUN)
    if not (dag_id in SWEEP_DAG_IDS or dag_id in JOB_KINDS or is_benchmark(dag_id)):
        return _html(message_page("No report", "This DAG measures nothing.", base))
    if state in ("success", "failed"):
        text = "It ended before it had stored anything. The log of its last task says why."
        return _html(message_page("No results", text, base))
    awaited = "a worker" if dag_id in SWEEP_DAG_IDS else "its node"
    text = f"It has stored nothing so far. It may be waiting for {awaited}."
    return _html(message_page("No results yet", text, base, refresh=True))


@app.exception_handler(psycopg.OperationalError)
def _lost_warehouse(request: Request, error: Exception) -> Response:
    return _refusal(request, HTTPException(503, "The warehouse cannot be reached."))


@app.exception_handler(RequestValidationError)
def _no_such_page(request: Request, error: Exception) -> Response:
    """Answer 404 to a request that fails validation, which only a wrong path can do."""
    return _refusal(request, HTTPException(404, _NO_PAGE))


@app.exception_handler(InputError)
def _bad_input(request: Request, error: InputError) -> Response:
    return _refusal(request, HTTPException(400, str(error)))


@app.exception_handler(HTTPException)
def _refusal(request: Request, error: HTTPException) -> Response:
    if _asks_for_data(request) or "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"detail": error.detail}, error.status_code, _HEADERS)
    title = "Log in to Airflow first" if error.status_code == 401 else "That cannot be shown"
    page = message_page(title, error.detail, request.scope["root_path"])
    return HTMLResponse(page, error.status_code, _HEADERS)


def _asks_for_data(request: Request) -> bool:
    return request.url.path.endswith((".json", ".csv"))


def _page(report: AnyReport, viewer: Viewer, base: str | None = None, query: str = "") -> str:
    if isinstance(report, SimulationReport):
        return simulation_page(report, base)
    if isinstance(report, Report):
        return report_page(report, base, query, viewer.may_see)
    return report.page(base)


def _html(page: str, status: int = 200) -> Response:
    return HTMLResponse(page, status, _HEADERS)


def _rows(rows: Sequence[Row], form: str) -> Response:
    if form == "json":
        return Response(json_text(rows), media_type="application/json", headers=_HEADERS)
    text = csv_text(list(rows[0]), [list(row.values()) for row in rows]) if rows else ""
    return Response(text, media_type="text/csv", headers=_HEADERS)
