"""The operator that takes one turn of a study: a run, or the runs of one search."""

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

from cotenant.orchestration import task_code
from cotenant.orchestration.task_context import (
    ENDED_STATES,
    RETRIES_KEY,
    TURN_KEY,
    VALIDATE_TASK,
    is_active,
)

# Airflow fixes a task's retries when it parses the DAG, so the study's own number is a limit
# within them. They also cover this task's own death, which must not fail a sound run.
_TASK_RETRIES = 20
RETRY_SETTINGS: dict[str, Any] = {"retries": _TASK_RETRIES, "retry_delay": timedelta(seconds=5)}
# An XCom of `validate`: the settings of each arm that a search may choose.
SEARCHED_ARMS_KEY = "searched_arms"
# An XCom of a search, which lasts for one try: the tenants of each run that it has started.
_STARTED_KEY = "started_tenants"
_TURN_POLL = timedelta(seconds=15)


class RunModeOperator(TriggerDagRunOperator):
    # Not `conf`: it holds users' text, in which Airflow would fill in a connection's password.
    template_fields = ("trigger_dag_id", "trigger_run_id")

    def __init__(self, *, search: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.search = search

    def execute(self, context: Context) -> None:
        if self.search:
            self._take_step(context, self.search)
        else:
            self._start_run(context)

    def execute_complete(self, context: Context, event: tuple[str, dict[str, Any]]) -> None:
        if self.search:
            self._take_step(context, self.search)
            return
        try:
            super().execute_complete(context, event)
        except AirflowException as error:
            self._require_not_stopped(event[1]["run_ids"][0])
            if self._retries_used(context) >= self._retries_allowed(context):
                raise AirflowFailException(str(error)) from None
            raise

    def _start_run(self, context: Context) -> None:
        dag_id, run_id = self.trigger_dag_id, str(self.trigger_run_id)
        self._await_if_live(context, run_id)
        if task_code.tasks.has_succeeded(context, dag_id, run_id):
            return
        if self._retries_used(context) > 0:
            self._require_not_stopped(run_id)
        has_failed = self._has_ended(context, run_id, "failed")
        if has_failed and self._retries_used(context) > self._retries_allowed(context):
            raise AirflowFailException(f"The run {run_id} of {dag_id} has failed")
        self._await_turn(context)
        self._trigger(context)

    def _take_step(self, context: Context, which: dict[str, Any]) -> None:
        """Starts the search's next run and comes back here when that ends, until none is left."""
        ti = context["ti"]
        search = task_code.tasks.stored_search(context, which["arm"], which["round"])
        for count in search.verdicts():
            self._await_if_live(context, search.dag_run_id(count))
        verdicts = search.verdicts()
        self.log.info("By tenants, so far: %s", verdicts)
        started = ti.xcom_pull(self.task_id, key=_STARTED_KEY, map_indexes=ti.map_index) or []
        if not started and self._retries_used(context) > 0:
            # This task has died, which grants the runs that had failed no fresh start.
            runs = {count: search.dag_run_id(count) for count in verdicts}
            started = [c for c, run in runs.items() if self._has_ended(context, run, "failed")]
        allowed = self._retries_allowed(context)
        given_up = {
            count
            for count in started
            if started.count(count) > allowed or self._was_stopped(search.dag_run_id(count))
        }
        if (chosen := search.plan.next_count(verdicts, given_up)) is None:
            if undecided := search.plan.undecided(verdicts):
                raise AirflowFailException(
                    f"The search cannot be settled: the run {search.dag_run_id(undecided[0])} of "
                    f"{self.trigger_dag_id} did not show whether it meets the SLO"
                )
            return
        if not started:
            self._await_turn(context)
        search.choose(chosen)
        ti.xcom_push(_STARTED_KEY, [*started, chosen])
        settings = ti.xcom_pull(VALIDATE_TASK, key=SEARCHED_ARMS_KEY)[search.plan.arms[chosen]]
        self.trigger_run_id, self.conf = search.dag_run_id(chosen), settings | self.conf
        self._trigger(context)

    def _trigger(self, context: Context) -> None:
        task_code.tasks.prepare_turn(context)
        self.conf = {**dict(self.conf or {}), TURN_KEY: context["ti"].map_index}
        super().execute(context)

    def _was_stopped(self, run_id: str) -> bool:
        return task_code.tasks.was_run_stopped(self.trigger_dag_id, run_id)

    def _require_not_stopped(self, run_id: str) -> None:
        """Fail for good if a person has stopped the run, whatever the study's `retries` says."""
        if self._was_stopped(run_id):
            raise AirflowFailException(f"The run {run_id} of {self.trigger_dag_id} was stopped")

    def _await_turn(self, context: Context) -> None:
        """The scheduler goes by the study's order, but would pass a task that awaits a retry."""
        ti = context["ti"]
        states = ti.get_task_states(ti.dag_id, task_ids=[self.task_id], run_ids=[ti.run_id])
        earlier = (f"{self.task_id}_{index}" for index in range(ti.map_index or 0))
        if any(states[ti.run_id][task] not in ENDED_STATES for task in earlier):
            # Not deferred, which would keep the study's one place from the earlier task.
            raise AirflowRescheduleException(datetime.now(UTC) + _TURN_POLL)

    def _await_if_live(self, context: Context, run_id: str) -> None:
        """Clearing a live run would throw its work away."""
        if is_active(context, self.trigger_dag_id, run_id):
            trigger = DagStateTrigger(
                dag_id=self.trigger_dag_id,
                states=[*self.allowed_states, *self.failed_states],
                run_ids=[run_id],
                poll_interval=self.poke_interval,
            )
            self.defer(trigger=trigger, method_name="execute_complete")

    def _has_ended(self, context: Context, run_id: str, state: str) -> bool:
        return context["ti"].get_dr_count(self.trigger_dag_id, run_ids=[run_id], states=[state]) > 0

    @staticmethod
    def _retries_used(context: Context) -> int:
        """Since the task was last cleared, which raises `max_tries`."""
        ti = context["ti"]
        return ti.try_number - 1 - (ti.max_tries - _TASK_RETRIES)

    @staticmethod
    def _retries_allowed(context: Context) -> int:
        return int(context["ti"].xcom_pull(task_ids=VALIDATE_TASK, key=RETRIES_KEY) or 0)
