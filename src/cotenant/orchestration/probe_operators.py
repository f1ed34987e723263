"""The operator that starts probes, and the sensor that waits for their nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.sdk import Context

from cotenant.orchestration import task_code
from cotenant.orchestration.node_job_tasks import JobLeaseSensor, JobPodOperator, job_of
from cotenant.orchestration.operators import StartCollectorOperator
from cotenant.probes.plan import ProbePlan

if TYPE_CHECKING:
    from cotenant.jobs.job import JobAttempt
    from cotenant.kube.pods import Create


# The name under which it was released.
StartObserversOperator = StartCollectorOperator


class ProbeNodesSensor(JobLeaseSensor):
    def poke(self, context: Context) -> bool:
        with task_code.resuming.attended(context):
            awaited = task_code.probe_job.take_nodes(job_of(context, ProbePlan))
        if awaited:
            self.log.info("Waiting for %s", awaited)
        return awaited is None


class RunProbesOperator(JobPodOperator):
    """One task for all: each would otherwise keep the node waiting for the scheduler."""

    plan_type = ProbePlan

    def work(self, attempt: JobAttempt[ProbePlan], create: Create) -> None:
        task_code.probe_job.run_probes(attempt, create, self.require_not_killed)
