"""A node job, as each of its tasks sees it, and the steps that every such job has."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, TypeVar
from uuid import UUID

from sqlalchemy import Engine

from cotenant.common.errors import CotenantError, CutOffError, describe_failure
from cotenant.config.job_plans import JobPlan
from cotenant.jobs.frozen_files import FrozenFiles, frozen_programs
from cotenant.jobs.interruptions import Ending
from cotenant.jobs.store import FileKind, JobRow
from cotenant.jobs.teardown import clear_node, end_attempt, give_node_back
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease, fenced
from cotenant.kube.lost_pods import blaming_lost_pods
from cotenant.kube.naming import AttemptId
from cotenant.kube.node.facts import site_problems

P = TypeVar("P", bound=JobPlan)


@dataclass(frozen=True)
class Job(Generic[P]):
    job_id: UUID
    dag_id: str
    dag_run_id: str
    plan: P
    # Called only by a job that needs its node.
    connect: Callable[[], Cluster]
    warehouse: Engine

    @cached_property
    def cluster(self) -> Cluster:
        return self.connect()

    @cached_property
    def row(self) -> JobRow:
        return JobRow(self.warehouse, self.job_id)

    @cached_property
    def programs(self) -> dict[str, str]:
        """The programs for its pods, as they were when the job started."""
        return frozen_programs(FrozenFiles(self.warehouse, self.job_id), self.plan.on_gpu)

    @cached_property
    def lease(self) -> NodeLease:
        owner = f"{self.dag_id} {self.dag_run_id}"
        return NodeLease(self.cluster, self.plan.site.node, str(self.job_id), owner)

    @cached_property
    def fenced_cluster(self) -> Cluster:
        return fenced(self.cluster, self.lease)

    @contextmanager
    def step(self) -> Iterator["JobAttempt[P]"]:
        """Holds the node for a step of the live attempt, and records why the step failed."""
        if (number := self.row.live_attempt()) is None:
            raise CutOffError("The attempt has ended before this step could begin")
        try:
            with self.lease.kept(), blaming_lost_pods(self.cluster, AttemptId(self.job_id, number)):
                yield JobAttempt(self, number)
        except BaseException as error:
            self.row.note_failure(number, describe_failure(error))
            raise


class JobAttempt(Generic[P]):
    def __init__(self, job: Job[P], number: int) -> None:
        self.job, self.number = job, number
        self.plan: P = job.plan
        self.identity = AttemptId(job.job_id, number)

    def require_current(self) -> None:
        """A teardown may have run meanwhile, or a later attempt, which has the same lease."""
        if self.job.row.live_attempt() != self.number:
            raise CutOffError(f"Attempt {self.number} has ended")
        self.job.lease.renew()

    def keep(self, kind: FileKind, name: str, content: bytes) -> None:
        self.job.row.keep(self.number, kind, name, content)

    def keep_json(self, kind: FileKind, name: str, data: object) -> None:
        self.keep(kind, name, json.dumps(data, indent=2).encode())


def open_job(job: Job[P]) -> None:
    """Opens an attempt, clears away what dead runs left on the node, and checks the site."""
    if not job.plan.needs_node:
        job.row.release(job.row.open_attempt(job.plan, job.dag_id, job.dag_run_id))
        return
    job.lease.renew()
    job.row.open_attempt(job.plan, job.dag_id, job.dag_run_id)
    with job.step() as attempt:
        clear_node(job.fenced_cluster, job.plan, attempt.identity)
        if problems := site_problems(job.cluster, site := job.plan.site):
            raise CotenantError(f"The site {site.name} is not ready: {'; '.join(problems)}")


def tear_down_job(job: Job[P], *last_steps: Callable[[JobAttempt[P]], None]) -> None:
    """`last_steps` run while the pods are still there. None can keep the node from coming back."""
    if job.plan.needs_node:
        end_attempt(
            job.row,
            lambda number: [partial(step, JobAttempt(job, number)) for step in last_steps],
            lambda: give_node_back(job.cluster, job.lease, job.plan, str(job.job_id)),
            job.row.release,
        )


def conclude_job(
    job: Job[P], find_problems: Callable[[Job[P]], Sequence[str]], ending: Ending | None = None
) -> None:
    """Green only if no step has failed, and nothing is wrong with what is stored."""
    if (number := job.row.latest_attempt()) is None:
        raise CotenantError(f"The job {job.job_id} has stored nothing")
    job.row.close(number, find_problems(job), ending)
    status, failure = job.row.outcome() or ("", None)
    if failure:
        raise CotenantError(
            failure if status == "stopped" else f"The job {job.job_id} failed: {failure}"
        )
