"""The operator that starts one run of a study, waits for it, and resumes it if it fails."""

from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.triggers.external_task import DagStateTrigger
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from cotenant.orchestration.task_context import RETRIES_KEY, VALIDATE_TASK, is_active
from cotenant.spec.study_params import MAX_RETRIES

# Airflow fixes a task's retries when it parses the DAG, so the study's own number is a limit
# within them. They also cover this task's own death, which must not fail a sound run.
RETRY_SETTINGS: dict[str, Any] = {"retries": MAX_RETRIES, "retry_delay": timedelta(seconds=10)}


class RunModeOperator(TriggerDagRunOperator):
    def execute(self, context: Context) -> None:
        dag_id, run_id = self.trigger_dag_id, str(self.trigger_run_id)
        is_retry = self._retries_used(context) > 0
        # Clearing a live run would throw its work away.
        if is_active(context, dag_id, run_id):
            self._await_end()
        if is_retry and context["ti"].get_dr_count(dag_id, run_ids=[run_id], states=["success"]):
            return
        has_failed = context["ti"].get_dr_count(dag_id, run_ids=[run_id], states=["failed"])
        if has_failed and self._retries_used(context) > self._retries_allowed(context):
            raise AirflowFailException(f"The run {run_id} of {dag_id} has failed")
        super().execute(context)

    def execute_complete(self, context: Context, event: tuple[str, dict[str, Any]]) -> None:
        try:
            super().execute_complete(context, event)
        except AirflowException as error:
            if self._retries_used(context) >= self._retries_allowed(context):
                raise AirflowFailException(str(error)) from None
            raise

    def _await_end(self) -> None:
        trigger = DagStateTrigger(
            dag_id=self.trigger_dag_id,
            states=[*self.allowed_states, *self.failed_states],
            run_ids=[str(self.trigger_run_id)],
            poll_interval=self.poke_interval,
        )
        self.defer(trigger=trigger, method_name="execute_complete")

    @staticmethod
    def _retries_used(context: Context) -> int:
        """Since the task was last cleared, which raises `max_tries`."""
        ti = context["ti"]
        return ti.try_number - 1 - (ti.max_tries - MAX_RETRIES)

    @staticmethod
    def _retries_allowed(context: Context) -> int:
        return int(context["ti"].xcom_pull(task_ids=VALIDATE_TASK, key=RETRIES_KEY) or 0)
