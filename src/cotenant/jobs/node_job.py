"""A node job: a power run or a set of probes, which holds a node but measures no sharing mode.

Its row and its files are in tables of their own, so it never enters a ranking.
"""

from collections.abc import Sequence
from typing import TypeVar

from cotenant.config.job_plans import JobPlan
from cotenant.jobs.interruptions import Ending
from cotenant.jobs.job import Attempt, FileKind, Job
from cotenant.jobs.store import JobRow

P = TypeVar("P", bound=JobPlan)


class NodeJob(Job[P, "NodeJobAttempt[P]"]):
    """A job that is stored in the table `node_jobs`: a power run or a set of probes."""

    id_column = "job_id"

    @property
    def row(self) -> JobRow:
        return JobRow(self.warehouse, self.id)

    @property
    def needs_node(self) -> bool:
        return self.plan.needs_node

    def attempt(self, number: int) -> "NodeJobAttempt[P]":
        return NodeJobAttempt(self, number)

    def open_attempt(self) -> int:
        self.renew_leases()
        number = self.row.open_attempt(self.plan, self.dag_id, self.dag_run_id)
        if not self.needs_node:
            self.row.release(number)
        return number

    def end_attempt(self, number: int, ending: Ending) -> None:
        """Record that the node is free. The row stays open, since later tasks need no node."""
        self.row.release(number)

    def close(self, ending: Ending, problems: Sequence[str] = ()) -> str | None:
        if ending.cut_off and ending.resumes():
            return ending.cut_off
        self.row.close(None, "; ".join(problems), ending)
        return None


class NodeJobAttempt(Attempt[P]):
    """An attempt of a node job. Its raw files are stored in the warehouse as text."""

    job: NodeJob[P]

    def save_file(self, kind: FileKind, name: str, content: bytes) -> None:
        self.job.row.save_file(self.number, kind, name, content)
