"""A run, as each of its tasks sees it. Tasks share only the plan, the warehouse and the cluster."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from uuid import UUID

from sqlalchemy import Engine

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.faults.store import FaultRows
from cotenant.benchmark.plan.deviations import deviations
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.store.measurements import Measurements
from cotenant.benchmark.store.runs import RunRow
from cotenant.common.errors import CutOffError, describe_failure
from cotenant.jobs.frozen_files import FrozenFiles, frozen_files_of, frozen_programs
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease, fenced
from cotenant.kube.lost_pods import blaming_lost_pods
from cotenant.kube.naming import AttemptId
from cotenant.kube.programs import programs_of_run
from cotenant.warehouse.artifacts import Artifacts, Kind, StoreError, StorePath


@dataclass(frozen=True)
class Run:
    run_id: UUID
    dag_id: str
    dag_run_id: str
    plan: RunPlan
    cluster: Cluster
    warehouse: Engine
    store: StorePath

    @cached_property
    def row(self) -> RunRow:
        return RunRow(self.warehouse, self.run_id)

    @cached_property
    def frozen(self) -> FrozenFiles:
        return frozen_files_of(self.warehouse, self.run_id, self.dag_id, self.dag_run_id)

    @cached_property
    def programs(self) -> dict[str, str]:
        """The programs for its pods, as they were when the run or its study started."""
        return programs_of_run(self.plan, frozen_programs(self.frozen, self.plan.on_gpu))

    @cached_property
    def lease(self) -> NodeLease:
        owner = f"{self.dag_id} {self.dag_run_id}"
        return NodeLease(self.cluster, self.plan.site.node, str(self.run_id), owner)

    @cached_property
    def fenced_cluster(self) -> Cluster:
        """For changes that only the lease's holder may make."""
        return fenced(self.cluster, self.lease)

    @contextmanager
    def step(self) -> Iterator["LiveAttempt"]:
        """Holds the node for a step of the open attempt, and records why the step failed."""
        number = self.row.live_attempt()
        if number is None:
            raise CutOffError("The attempt has ended before this step could begin")
        try:
            with self.lease.kept(), blaming_lost_pods(self.cluster, AttemptId(self.run_id, number)):
                yield LiveAttempt(self, number)
        except BaseException as error:
            self.row.note_failure(number, describe_failure(error))
            raise


class LiveAttempt:
    """An attempt's pods, and the places where its results go."""

    def __init__(self, run: Run, number: int) -> None:
        self.run, self.plan = run, run.plan
        self.identity = AttemptId(run.run_id, number)
        self.pods = AttemptPods(run.cluster, run.plan, self.identity, self._log_file)
        self.measurements = Measurements(run.warehouse, run.plan, run.run_id, number)
        self.artifacts = Artifacts(run.warehouse, run.store, run.run_id, number)
        self.faults = FaultRows(run.warehouse, run.run_id, number)
        self._store_error: StoreError | None = None

    def require_current(self) -> None:
        """A teardown may have run meanwhile, or a later attempt, which has the same lease."""
        if self.run.row.live_attempt() != self.identity.number:
            raise CutOffError(f"Attempt {self.identity.number} has ended")
        self.run.lease.renew()

    def keep_if_possible(self, kind: Kind, name: str, content: bytes) -> None:
        """Fails the run if the store does, but lets the result in hand reach the warehouse."""
        try:
            self.artifacts.add(kind, name, content)
        except StoreError as error:
            self._store_error = self._store_error or error
            self.run.row.note_failure(self.identity.number, str(error))

    def keep_log(self, part: str) -> None:
        """Fault trials put several pods in one place, whose logs are numbered."""
        if log := self.pods.log(part):
            self.keep_if_possible("log", self.unused_name(f"logs/{part}", "log"), log)

    def unused_name(self, stem: str, suffix: str) -> str:
        taken = self.artifacts.names()
        names = chain([f"{stem}.{suffix}"], (f"{stem}.{number}.{suffix}" for number in count(2)))
        return next(name for name in names if name not in taken)

    def _log_file(self, part: str) -> str:
        name = self.unused_name(f"logs/{part}", "log")
        return f"{self.run.run_id}/attempt-{self.identity.number}/{name}, among the raw files"

    def require_store(self) -> None:
        if self._store_error:
            raise self._store_error

    def keep_json(self, kind: Kind, name: str, data: object) -> None:
        self.artifacts.add(kind, name, json.dumps(data, indent=2).encode())

    def add_versions(self, versions: dict[str, str]) -> None:
        known = self.run.row.add_versions(self.identity.number, versions)
        if (found := deviations(self.plan, known)) is not None:
            self.run.row.set_deviations(found)
