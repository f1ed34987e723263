"""The pods of one attempt, as they stand on the cluster."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial

from cotenant.analysis.evidence import Observation
from cotenant.cluster.api import Cluster
from cotenant.cluster.channel import Agent, PodConnection
from cotenant.cluster.manifests import AGENT_PORT, Manifest
from cotenant.cluster.naming import NODE_LABEL, Attempt
from cotenant.cluster.pod_status import (
    container_state,
    container_status,
    fatal_problem,
    set_up_problem,
)
from cotenant.cluster.readiness import why_no_completion
from cotenant.cluster.sweep import belongs_to
from cotenant.errors import CotenantError
from cotenant.spec.plan import RunPlan

# Long enough to pull an image.
_AGENT_START_LIMIT_S = 900
_COMPLETION_LIMIT_S = 30
_POLL_S = 0.25


class Deployment:
    """A pod is known by its part in the run: `collector`, `load` or a tenant's name."""

    def __init__(self, cluster: Cluster, plan: RunPlan, attempt: Attempt) -> None:
        self._cluster, self._plan, self._attempt = cluster, plan, attempt
        self._namespace = plan.site.namespace

    def pod(self, part: str) -> Manifest | None:
        return self._cluster.pod(self._namespace, self._attempt.name(part))

    def log(self, part: str) -> bytes:
        return self._cluster.log(self._namespace, self._attempt.name(part))

    def is_running(self, part: str) -> bool:
        return container_state(self.pod(part)) == "running"

    def live_pod(self, part: str) -> Manifest:
        """Fails, with the cause and the end of the log, if the pod cannot or can no longer run."""
        pod = self.pod(part)
        problem = fatal_problem(pod, datetime.now(UTC))
        if pod and not problem and container_state(pod) == "waiting":
            problem = set_up_problem(pod, self._cluster.events(pod))
        if problem or pod is None:
            tail = "\n".join(self.log(part).decode(errors="replace").splitlines()[-10:])
            log = f"\nThe end of its log:\n{tail}" if tail else ""
            raise CotenantError(f"The pod of {part} failed: {problem}{log}")
        return pod

    def why_not_ready(self, tenant: str) -> str | None:
        """None once a tenant completes a request. Fails if waiting longer is of no use."""
        pod = self.live_pod(tenant)
        if container_state(pod) != "running":
            reason: str | None = "its container has not started"
        else:
            connection = PodConnection(
                self._dial(tenant, self._plan.engine.port), _COMPLETION_LIMIT_S
            )
            reason = why_no_completion(connection, self._plan.workload.name)
        age = datetime.now(UTC) - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
        if reason and age.total_seconds() > (limit_s := self._plan.workload.startup_limit_s):
            raise CotenantError(f"{tenant} was not ready within {limit_s} s: {reason}")
        return reason

    def await_ready(self, tenant: str) -> None:
        while self.why_not_ready(tenant):
            time.sleep(_POLL_S)

    def url(self, tenant: str) -> str:
        address = self.live_pod(tenant)["status"]["podIP"]
        host = f"[{address}]" if ":" in address else address
        return f"http://{host}:{self._plan.engine.port}"

    @contextmanager
    def agent(self, part: str) -> Iterator[Agent]:
        deadline = time.monotonic() + _AGENT_START_LIMIT_S
        while container_state(self.live_pod(part)) != "running":
            if time.monotonic() > deadline:
                raise CotenantError(f"The pod of {part} did not start in {_AGENT_START_LIMIT_S} s")
            time.sleep(_POLL_S)

        def require_alive() -> None:
            self.live_pod(part)

        with closing(
            Agent(f"the {part} pod", self._dial(part, AGENT_PORT), require_alive)
        ) as agent:
            yield agent

    def execute(self, part: str, command: list[str]) -> str:
        return self._cluster.execute(self._namespace, self._attempt.name(part), command)

    def observe(self, cpu_state_script: str) -> dict[str, Observation]:
        """Of every tenant, by name."""
        on_node = self._cluster.pods({NODE_LABEL: self._plan.site.node})
        strangers = [
            pod["metadata"]["name"] for pod in on_node if not belongs_to(pod, self._attempt)
        ]
        observations = {}
        for name in (tenant.name for tenant in self._plan.tenants):
            pod = self.pod(name)
            state = container_state(pod)
            restarts = container_status(pod).get("restartCount", 0) if pod else 0
            read = self.execute(name, ["sh", "-c", cpu_state_script]) if state == "running" else ""
            observations[name] = Observation(state, restarts, strangers, read)
        return observations

    def _dial(self, part: str, port: int) -> Callable[[], socket.socket]:
        return partial(self._cluster.connect, self._namespace, self._attempt.name(part), port)
