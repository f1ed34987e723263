"""The plugin's routes. Airflow gives a plugin's app no authentication, so we ask for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Annotated, Any, Literal
from uuid import UUID

import psycopg
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.sdk.exceptions import AirflowNotFoundException
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from cotenant.errors import InputError
from cotenant.orchestration import services
from cotenant.report.formats import csv_text, json_text
from cotenant.report.node_jobs import JobReport, job_report
from cotenant.report.pages import CONTENT_POLICY, list_page, message_page, report_page
from cotenant.report.report import Report
from cotenant.report.simulated.page import simulation_page
from cotenant.report.simulated.report import SimulationReport
from cotenant.spec.identity import STUDY_DAG_ID, SWEEP_DAG_IDS, is_benchmark
from cotenant.spec.node_jobs import JOB_KINDS
from cotenant.warehouse import node_job_queries, simulation_queries
from cotenant.warehouse import report_queries as queries
from cotenant.warehouse.reading import Connection

Row = Mapping[str, Any]
AnyReport = Report | SimulationReport | JobReport
_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LISTED = ("id", "kind", "name", "status", "origin", "device_kind", "arms", "rounds", "started_at")
_SIMULATIONS_LISTED = (
    *("id", "kind", "status", "origin", "device_kind", "modes"),
    *("planned_cases", "stored_cases", "started_at"),
)
_JOBS_LISTED = ("id", "kind", "status", "origin", "device_kind", "site", "node", "started_at")

app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)


class Reader:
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


def _warehouse() -> Iterator[Connection]:
    try:
        connection = services.open_warehouse()
    except (psycopg.Error, AirflowNotFoundException) as error:
        raise HTTPException(503, "The warehouse cannot be reached.") from error
    with closing(connection):
        # So that all the tables of one page show the same moment.
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.read_only = True
        yield connection


ReaderDep = Annotated[Reader, Depends()]
WarehouseDep = Annotated[Connection, Depends(_warehouse)]


def _subjects(reader: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(reader.may_see, queries.list_subjects(warehouse)))


def _simulations(reader: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(reader.may_see, simulation_queries.list_simulations(warehouse)))


def _jobs(reader: ReaderDep, warehouse: WarehouseDep) -> list[Row]:
    return list(filter(reader.may_see, node_job_queries.list_jobs(warehouse)))


def _report(subject_id: UUID, reader: ReaderDep, warehouse: WarehouseDep) -> AnyReport:
    simulation = simulation_queries.describe_simulation(warehouse, subject_id)
    job = node_job_queries.describe_job(warehouse, subject_id)
    subject = simulation or job or queries.describe_subject(warehouse, subject_id)
    if not reader.may_see(subject or {"dag_id": STUDY_DAG_ID, "dag_ids": []}):
        raise HTTPException(403, "You may not read the DAGs of this result.")
    if subject is None:
        raise HTTPException(404, "There is no such study, run, simulation or job.")
    if simulation:
        return SimulationReport.of(warehouse, subject_id)
    if job:
        return job_report(warehouse, job)
    return Report.of(warehouse, subject_id, reader.request.query_params)


SubjectsDep = Annotated[list[Row], Depends(_subjects)]
SimulationsDep = Annotated[list[Row], Depends(_simulations)]
JobsDep = Annotated[list[Row], Depends(_jobs)]
ReportDep = Annotated[AnyReport, Depends(_report)]


@app.get("/")
def studies(
    subjects: SubjectsDep, simulations: SimulationsDep, jobs: JobsDep, reader: ReaderDep
) -> Response:
    return _html(list_page(subjects, simulations, reader.base, jobs))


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
def report_view(report: ReportDep, reader: ReaderDep) -> Response:
    return _html(_page(report, reader, reader.base, reader.request.url.query))


@app.get("/reports/{subject_id}/report.html")
def report_file(subject_id: UUID, report: ReportDep, reader: ReaderDep) -> Response:
    name = f"cotenant-{subject_id.hex[:8]}.html"
    headers = _HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return HTMLResponse(_page(report, reader), headers=headers)


@app.get("/reports/{subject_id}/report.json")
def report_as_data(report: ReportDep) -> Response:
    return Response(json_text(report.as_data()), media_type="application/json", headers=_HEADERS)


@app.get("/reports/{subject_id}/{table}.{form}")
def report_table(table: str, form: Literal["csv", "json"], report: ReportDep) -> Response:
    return _rows(report.table(table), form)


@app.get("/dags/{dag_id}/runs/{dag_run_id:path}")
def report_of_dag_run(
    dag_id: str, dag_run_id: str, reader: ReaderDep, warehouse: WarehouseDep
) -> Response:
    if not reader.may_read(dag_id):
        raise HTTPException(403, "You may not read this DAG.")
    if dag_id in SWEEP_DAG_IDS:
        find, awaited = simulation_queries.simulation_of_dag_run, "a worker"
    elif dag_id in JOB_KINDS:
        find, awaited = node_job_queries.job_of_dag_run, "its node"
    elif is_benchmark(dag_id):
        find, awaited = queries.subject_of_dag_run, "its node"
    else:
        return _html(message_page("No report", "This DAG measures nothing.", reader.base))
    if subject_id := find(warehouse, dag_id, dag_run_id):
        return report_view(_report(subject_id, reader, warehouse), reader)
    text = f"It has stored nothing. It may be waiting for {awaited}, or its params were refused."
    return _html(message_page("No results yet", text, reader.base, refresh=True))


@app.exception_handler(InputError)
def _bad_input(request: Request, error: InputError) -> Response:
    return _refusal(request, HTTPException(400, str(error)))


@app.exception_handler(HTTPException)
def _refusal(request: Request, error: HTTPException) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"detail": error.detail}, error.status_code, _HEADERS)
    title = "Log in to Airflow first" if error.status_code == 401 else "That cannot be shown"
    page = message_page(title, error.detail, request.scope["root_path"])
    return HTMLResponse(page, error.status_code, _HEADERS)


def _page(report: AnyReport, reader: Reader, base: str | None = None, query: str = "") -> str:
    if isinstance(report, SimulationReport):
        return simulation_page(report, base)
    if isinstance(report, Report):
        return report_page(report, base, query, reader.may_see)
    return report.page(base)


def _html(page: str) -> Response:
    return HTMLResponse(page, headers=_HEADERS)


def _rows(rows: Sequence[Row], form: str) -> Response:
    if form == "json":
        return Response(json_text(rows), media_type="application/json", headers=_HEADERS)
    text = csv_text(list(rows[0]), [list(row.values()) for row in rows]) if rows else ""
    return Response(text, media_type="text/csv", headers=_HEADERS)
