"""The operator that takes one turn of a study: a run, or the runs of one search.

It gathers facts from Airflow and the warehouse, and does what `study.plan.next_step` decides.
"""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.triggers.external_task import DagStateTrigger
from airflow.sdk import Context
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
)

from cotenant.common.errors import CotenantError
from cotenant.jobs.interruptions import was_stopped
from cotenant.kube.client import Cluster
from cotenant.kube.node.autoscalers import protect_node
from cotenant.orchestration import services
from cotenant.orchestration.freezing import frozen_site
from cotenant.orchestration.stopping import interruptions_of
from cotenant.orchestration.task_context import (
    ENDED_STATES,
    RETRIES_KEY,
    TURN_KEY,
    VALIDATE_TASK,
    is_active,
)
from cotenant.study.plan.next_step import (
    RunState,
    Step,
    Turn,
    counts_started,
    next_step_of_run,
    next_step_of_search,
    step_after_failure,
)
from cotenant.study.store.studies import StoredSearch, runs_of_study

logger = logging.getLogger(__name__)
# Airflow fixes a task's retries when it parses the DAG, so the study's own number is a limit
# within them. They also cover this task's own death, which must not fail a healthy run.
_TASK_RETRIES = 20
RETRY_SETTINGS: dict[str, Any] = {"retries": _TASK_RETRIES, "retry_delay": timedelta(seconds=5)}
# An XCom of `validate`: the settings of each arm that a search may choose.
SEARCHED_ARMS_KEY = "searched_arms"
# An XCom of `validate`: by site, the node that the study keeps from autoscalers.
KEPT_NODES_KEY = "kept_nodes"
# An XCom of a search, which lasts for one try: the tenants of each run that it has started.
_STARTED_KEY = "started_tenants"
_TURN_POLL = timedelta(seconds=15)
_FAILURES = {
    "stopped": "The run {run} of {dag} was stopped",
    "failed": "The run {run} of {dag} has failed",
    "undecided": "The search cannot be settled: the run {run} of {dag} did not show whether it "
    "meets the SLO",
}


class RunModeOperator(TriggerDagRunOperator):
    """Triggers a mode's DAG and waits for it. With `search`, it does so until the search ends."""

    # `conf` is left out, since it holds users' text, in which a template could ask for a
    # connection's password.
    template_fields = ("trigger_dag_id", "trigger_run_id")

    def __init__(self, *, search: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.search = search

    def execute(self, context: Context) -> None:
        if self.search:
            self._continue_search(context, self.search)
        else:
            run = self._state_of(context, str(self.trigger_run_id))
            self._carry_out(context, next_step_of_run(self._turn(context), run))

    def execute_complete(self, context: Context, event: tuple[str, dict[str, Any]]) -> None:
        """Go on after the run for which the task had deferred has ended."""
        if self.search:
            self._continue_search(context, self.search)
            return
        try:
            super().execute_complete(context, event)
        except AirflowException:
            run = self._state_of(context, event[1]["run_ids"][0])
            self._carry_out(context, step_after_failure(self._turn(context), run))

    def _continue_search(self, context: Context, which: dict[str, Any]) -> None:
        """Take the next step of the search that `which` names by its configuration and round."""
        ti, study_id = context["ti"], services.dag_run_uuid(context)
        search = StoredSearch.load(
            services.connect_warehouse(), study_id, which["arm"], which["round"]
        )
        runs = {count: RunState(search.dag_run_id(count)) for count in search.plan.arms}
        runs |= {
            count: self._state_of(context, search.dag_run_id(count)) for count in search.verdicts()
        }
        # The verdicts are read after the states, so a run that has just ended has its verdict.
        verdicts, turn = search.verdicts(), self._turn(context)
        self.log.info("By tenants, so far: %s", verdicts)
        pushed = ti.xcom_pull(self.task_id, key=_STARTED_KEY, map_indexes=ti.map_index) or []
        started = counts_started(turn, runs, pushed)
        step = next_step_of_search(turn, search.plan, verdicts, runs, started)
        if step.tenants is not None:
            search.choose(step.tenants)
            ti.xcom_push(_STARTED_KEY, [*started, step.tenants])
            settings = ti.xcom_pull(VALIDATE_TASK, key=SEARCHED_ARMS_KEY)
            self.conf = settings[search.plan.arms[step.tenants]] | self.conf
        self._carry_out(context, step)

    def _carry_out(self, context: Context, step: Step) -> None:
        """Carry out a step. All but `finish` leave the task by one of Airflow's exceptions."""
        names = {"run": step.dag_run_id, "dag": self.trigger_dag_id}
        match step.action:
            case "start_run":
                self._start_run(context, step.dag_run_id)
            case "wait_for_run":
                trigger = DagStateTrigger(
                    dag_id=self.trigger_dag_id,
                    states=[*self.allowed_states, *self.failed_states],
                    run_ids=[step.dag_run_id],
                    poll_interval=self.poke_interval,
                )
                self.defer(trigger=trigger, method_name="execute_complete")
            case "wait_for_turn":
                # A deferred task would keep the study's one running slot from the earlier task.
                raise AirflowRescheduleException(datetime.now(UTC) + _TURN_POLL)
            case "retry":
                raise AirflowException(_FAILURES["failed"].format(**names))
            case "fail":
                raise AirflowFailException(_FAILURES[step.cause or "failed"].format(**names))

    def _start_run(self, context: Context, dag_run_id: str) -> None:
        """Trigger the run, or clear it if it exists, and defer until it has ended."""
        # A study that is resumed has given its nodes up to the autoscalers.
        on_kept_nodes(context, protect_node)
        # A task that was marked by hand goes on for some seconds, and must start no run meanwhile.
        if interruptions_of(context["dag_run"]).ending().stopped:
            raise AirflowFailException("The study was stopped")
        self.trigger_run_id = dag_run_id
        self.conf = {**dict(self.conf or {}), TURN_KEY: context["ti"].map_index}
        super().execute(context)

    def _turn(self, context: Context) -> Turn:
        """Return this task's retries, and whether the study's earlier turns have ended."""
        ti = context["ti"]
        states = ti.get_task_states(ti.dag_id, task_ids=[self.task_id], run_ids=[ti.run_id])
        earlier = (f"{self.task_id}_{index}" for index in range(ti.map_index or 0))
        return Turn(
            # Clearing a task raises its `max_tries`, so this counts from the last clearing.
            retries_used=ti.try_number - 1 - (ti.max_tries - _TASK_RETRIES),
            retries_allowed=int(ti.xcom_pull(task_ids=VALIDATE_TASK, key=RETRIES_KEY) or 0),
            is_next=all(states[ti.run_id][task] in ENDED_STATES for task in earlier),
        )

    def _state_of(self, context: Context, dag_run_id: str) -> RunState:
        """Return what Airflow and the warehouse know about one of the study's runs."""
        dag_id, warehouse = self.trigger_dag_id, services.connect_warehouse()
        if is_active(context, dag_id, dag_run_id):
            return RunState(dag_run_id, is_active=True)
        runs = runs_of_study(warehouse, services.dag_run_uuid(context))
        stored = {(run.dag_id, run.dag_run_id): run.status for run in runs}
        failed = context["ti"].get_dr_count(dag_id, run_ids=[dag_run_id], states=["failed"])
        return RunState(
            dag_run_id,
            has_failed=failed > 0,
            has_succeeded=stored.get((dag_id, dag_run_id)) == "succeeded",
            was_stopped=was_stopped(warehouse, dag_id, dag_run_id),
        )


def on_kept_nodes(context: Context, change: Callable[[Cluster, str, str], None]) -> None:
    """Call `change(cluster, node, study id)` for each node that is kept from autoscalers."""
    kept = context["ti"].xcom_pull(VALIDATE_TASK, key=KEPT_NODES_KEY) or {}
    for name, node in kept.items():
        try:
            cluster = services.connect_cluster(frozen_site(context, name))
            change(cluster, node, str(services.dag_run_uuid(context)))
        except CotenantError as error:  # A run sets marks of its own, and the janitor lifts any.
            logger.warning("Cannot change the marks against autoscalers on %s: %s", node, error)
