"""Public. Builds cotenant's DAGs, for the bundled DAG files or for your own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import DAG, BaseOperator, TriggerRule, chain, conf, get_parsing_context

from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import JANITOR_DAG_ID, STUDY_DAG_ID, bench_dag_id, mode_of
from cotenant.config.templates import Mode
from cotenant.orchestration import task_code
from cotenant.orchestration.dag_parts import (
    LOAD_LIMIT,
    REPEATABLE,
    SWITCH_LIMIT,
    new_dag,
    python_task,
)
from cotenant.orchestration.form import bench_form, study_form, with_form
from cotenant.orchestration.modes_in_use import catalogue_for_parsing, modes_in_use
from cotenant.orchestration.operators import (
    DeployTenantsOperator,
    FaultsOperator,
    LoadOperator,
    StartCollectorOperator,
    StartMpsOperator,
)
from cotenant.orchestration.power_builders import build_power_dag
from cotenant.orchestration.probe_builders import build_probe_dag
from cotenant.orchestration.selection import chosen_modes, mode_versions
from cotenant.orchestration.sensors import NodeLeaseSensor, TenantsReadySensor
from cotenant.orchestration.study_runs import RETRY_SETTINGS, RunModeOperator
from cotenant.orchestration.sweep_builders import build_burst_dag, build_placement_dag
from cotenant.orchestration.task_context import RUN_MODE_TASK, VALIDATE_TASK

if TYPE_CHECKING:
    from cotenant.benchmark.run import Run
    from cotenant.benchmark.store.measurements import Stage

__all__ = [
    "build_bench_dag",
    "build_bench_dags",
    "build_burst_dag",
    "build_compare_dag",
    "build_janitor_dag",
    "build_placement_dag",
    "build_power_dag",
    "build_probe_dag",
]

_RUN_LABEL = "{{ task.trigger_dag_id }} {{ task.trigger_run_id.split('_', 2)[2] }}"


def build_bench_dags() -> list[DAG]:
    """`bench_<mode>` for each mode in Airflow's setting `[cotenant] modes`; by default, all."""
    catalogue, in_use = catalogue_for_parsing(), modes_in_use()
    # Airflow parses the file again before each task, while the device waits. It needs one DAG.
    needed = get_parsing_context().dag_id
    if needed and needed in map(bench_dag_id, [*catalogue.names(Mode), *in_use]):
        names = [mode_of(needed)]
    else:
        names = [mode.name for mode in chosen_modes(catalogue)]
        # A mode whose file is gone or broken keeps its DAG for the runs that still need it.
        names += sorted(
            in_use.keys() - {mode.name for mode in catalogue.readable(Mode)} - set(names)
        )
    return [_bench_dag(catalogue, mode_versions(catalogue, name, in_use)) for name in names]


def build_bench_dag(mode: str) -> DAG:
    """`bench_<mode>`: deploys one mode, proves it, loads it and stores the results."""
    catalogue = catalogue_for_parsing()
    return _bench_dag(catalogue, mode_versions(catalogue, mode, modes_in_use()))


def build_compare_dag() -> DAG:
    """`compare_modes`: runs the chosen modes' DAGs one at a time, as a study."""
    description = "Measures several ways of sharing one device under the same load."
    with new_dag(STUDY_DAG_ID, description, _COMPARE_DOC, "study") as dag:
        validate = python_task(
            VALIDATE_TASK, lambda: task_code.tasks.validate_study(), **REPEATABLE
        )
        validate.as_setup()
        runs = RunModeOperator.partial(
            task_id=RUN_MODE_TASK,
            logical_date=None,
            wait_for_completion=True,
            deferrable=True,
            poke_interval=2,
            # Clearing this task clears its run, which then measures what it lacks.
            reset_dag_run=True,
            fail_when_dag_is_paused=True,
            openlineage_inject_parent_info=False,
            max_active_tis_per_dagrun=1,
            execution_timeout=timedelta(days=5),
            map_index_template=_RUN_LABEL,
            **RETRY_SETTINGS,
        ).expand_kwargs(validate.output)
        # A teardown, so that the study's row is closed even if the DAG run is marked as failed.
        conclude = python_task("conclude", lambda: task_code.tasks.conclude_study(), **REPEATABLE)
        runs >> conclude.as_teardown(setups=validate, on_failure_fail_dagrun=True)
    return with_form(dag, study_form(catalogue_for_parsing()))


def build_janitor_dag() -> DAG:
    """`janitor`: runs every `[cotenant] janitor_minutes`, or with 0 only when it is triggered."""
    minutes = conf.getint("cotenant", "janitor_minutes", fallback=15)
    with new_dag(
        JANITOR_DAG_ID,
        "Clears away what dead runs have left, and closes their rows.",
        _JANITOR_DOC,
        schedule=timedelta(minutes=minutes) if minutes else None,
        catchup=False,
        max_active_runs=1,
        is_paused_upon_creation=False,
    ) as dag:
        python_task("clear_up", lambda: task_code.tasks.clear_up(), execution_timeout=SWITCH_LIMIT)
    return dag


def _bench_dag(catalogue: Catalogue, versions: Sequence[Mode]) -> DAG:
    """Build the DAG of a mode, with the tasks that any of its versions in use needs."""
    mode = versions[0]
    with new_dag(bench_dag_id(mode.name), mode.description, _BENCH_DOC, mode.device_kind) as dag:
        validate = python_task(
            VALIDATE_TASK, lambda: task_code.tasks.validate_run(mode.name), **REPEATABLE
        )
        # As setups, these run again whenever the load is cleared: a new attempt needs new pods.
        setups = [
            NodeLeaseSensor(task_id="lease"),
            _switch("preflight", lambda run: task_code.steps.preflight(run)),
            *(
                [_switch("prepare_node", lambda run: task_code.steps.prepare_node(run))]
                if any(each.device_kind == "gpu" for each in versions)
                else []
            ),
            StartCollectorOperator(task_id="start_collector"),
            *(
                [StartMpsOperator(task_id="start_mps")]
                if any(each.mps_daemon for each in versions)
                else []
            ),
            DeployTenantsOperator(task_id="deploy_tenants", execution_timeout=LOAD_LIMIT),
            TenantsReadySensor(task_id="wait_until_ready", execution_timeout=LOAD_LIMIT),
            _evidence("before"),
        ]
        load = LoadOperator(task_id="load", execution_timeout=LOAD_LIMIT)
        # Also after a failed load, since the points that it did store still need their proof.
        after = _evidence("after", trigger_rule=TriggerRule.ALL_DONE)
        faults = FaultsOperator(task_id="faults", execution_timeout=LOAD_LIMIT)
        load >> faults
        teardown = _switch("teardown", lambda run: task_code.tasks.tear_down_run(run), **REPEATABLE)
        teardown.as_teardown(setups=setups)
        # A teardown too: marking a run as failed skips ordinary tasks, and skipped counts as green.
        verdict = python_task(
            "verdict", lambda: task_code.tasks.conclude_or_resume_run(), **REPEATABLE
        )
        verdict.as_teardown(setups=validate, on_failure_fail_dagrun=True)
        chain(validate, *setups, load, after, faults, teardown, verdict)
        after >> teardown
    return with_form(dag, bench_form(catalogue, *versions))


def _step(task_id: str, step: Callable[[Run], None], **options: Any) -> BaseOperator:
    return python_task(task_id, lambda: task_code.tasks.run_step(step), **options)


def _switch(task_id: str, step: Callable[[Run], None], **options: Any) -> BaseOperator:
    """A step that may have to change the node's settings."""
    return _step(task_id, step, execution_timeout=SWITCH_LIMIT, **options)


def _evidence(stage: Stage, **options: Any) -> BaseOperator:
    return _step(
        f"evidence_{stage}", lambda run: task_code.evidence.take_evidence(run, stage), **options
    )


_BENCH_DOC = """
Takes the node, deploys the tenants, proves that the mode is in force, drives each load level with
AIPerf and stores each point as it ends. Then it injects the chosen faults, if any, and stores what
each does to the neighbours. The node is always given back.

`verdict` is green only if the warehouse holds a complete, valid and verified result; otherwise
its log says what is wrong. A run that is cut off resumes by itself. To stop it, mark it as failed;
to measure the missing points after that, clear it.

Results: `SELECT * FROM results.points JOIN results.runs USING (run_id)`, and `results.faults`.
"""

_COMPARE_DOC = """
Runs `bench_<mode>` for each chosen mode, one at a time and in a shuffled order, with the same
model and the same load per device. A mode that fails leaves the others running. To stop the
study and its current run, mark it as failed; to resume it, clear it.

`grid` sweeps any param, and `max_tenants` searches for the most tenants that meet the SLO. The log
of `validate` has an estimate of the device time.

Results: the run's **Report** tab, or `results.standings` and `results.comparisons`.
"""

_JANITOR_DOC = """
Removes the pods and MPS daemons of dead runs, restores their nodes' settings and closes their rows.
Nothing of a live run is touched. The log says what was done.
"""
