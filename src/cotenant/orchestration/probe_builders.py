"""Builds `node_probe`, with its trigger form."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, chain
from airflow.sdk.definitions.param import ParamsDict

from cotenant.config.catalogue import Catalogue, usual_sites
from cotenant.config.identity import PROBE_DAG_ID
from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import REPEATABLE, SWITCH_LIMIT, new_dag
from cotenant.orchestration.form import as_params, fields_of, probe_fields, site_field, with_form
from cotenant.orchestration.node_job_tasks import job_task, validation_task, verdict_task
from cotenant.orchestration.probe_operators import ProbeNodesSensor, RunProbesOperator
from cotenant.probes.plan import ProbeParams, ProbePlan, plan_probes

# A backstop: each probe has a time limit of its own.
_PROBES_LIMIT = timedelta(days=9)
_SECTIONS = {"Pods and nodes": ["pods", "one_per_node", "node_selector"], "Add-ons": ["addons"]}


def build_probe_dag() -> DAG:
    """`node_probe`: holds a node, and runs the chosen probes on it one after the other."""
    description = "Tests whether a node is fit to measure on: disk, network, topology and load."
    with new_dag(PROBE_DAG_ID, description, _DOC, "probe") as dag:
        validate = validation_task(ProbePlan, _plan)
        setups = [
            ProbeNodesSensor(plan_type=ProbePlan, task_id="lease"),
            job_task(
                "preflight",
                ProbePlan,
                lambda job: task_code.probe_job.preflight(job),
                execution_timeout=SWITCH_LIMIT,
            ),
        ]
        probes = RunProbesOperator(task_id="probes", execution_timeout=_PROBES_LIMIT)
        teardown = job_task(
            "teardown",
            ProbePlan,
            lambda job: task_code.probe_job.tear_down(job),
            execution_timeout=SWITCH_LIMIT,
            **REPEATABLE,
        ).as_teardown(setups=setups)
        verdict = verdict_task(ProbePlan, lambda job: task_code.probe_job.failed_probes(job))
        verdict.as_teardown(setups=validate, on_failure_fail_dagrun=True)
        chain(validate, *setups, probes, teardown, verdict)
    return with_form(dag, _form(Catalogue()))


def _plan(catalogue: Catalogue, given: Mapping[str, Any]) -> ProbePlan:
    plan = plan_probes(catalogue, given)
    return task_code.probe_job.with_fit_nodes(plan, task_code.services.connect_cluster(plan.site))


def _form(catalogue: Catalogue) -> ParamsDict:
    fields = fields_of(ProbeParams(site=usual_sites(catalogue, None)[0]))
    fields["site"] = site_field(catalogue, fields["site"])
    fields |= probe_fields(catalogue, fields, ("alone", "launcher"))
    # The plan checks these, and names the nearest valid spelling.
    fields["addons"] |= {"type": ["array", "null"], "items": {"type": "object"}}
    fields["node_selector"] = {
        key: fields["node_selector"][key] for key in ("title", "description", "default")
    } | {"type": ["object", "null"]}
    return as_params(fields, _SECTIONS)


_DOC = """
Takes the node, so that it disturbs no measurement, and runs each chosen probe in pods of its own.
Each section of a probe's log is stored as it ends. `cotenant probes` describes the probes.

`verdict` is green only if every probe has succeeded; the others' results are kept in any case.
Clear the DAG run to repeat those that failed.

Results: the run's **Report** tab, or `results.probes` and `results.probe_values`.
"""
