"""The pods of one attempt, as they stand on the cluster.

A server is ready when it completes a request. Health pages answer even when it cannot.
"""

import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus

from cotenant.benchmark.evidence.checks import Observation
from cotenant.benchmark.metrics.engine import log_excerpt, stated_version
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.common.errors import CotenantError, CutOffError
from cotenant.config.expressions import merge
from cotenant.config.site import Site
from cotenant.kube.agents import AGENT_PORT, BROKEN_CONNECTION, Agent, PodConnection
from cotenant.kube.cleanup import belongs_to
from cotenant.kube.client import Cluster, CommandTimeoutError
from cotenant.kube.naming import (
    CANARY,
    COLLECTOR,
    LOAD,
    MPS,
    NODE_LABEL,
    PART_LABEL,
    WATCHER,
    AttemptId,
    frontend_of,
)
from cotenant.kube.node.facts import NodeFacts, existing_node, foreign_gpu_pods
from cotenant.kube.pod_status import (
    ALL_PODS_LOST,
    GPU_UNSCHEDULABLE_GRACE,
    are_all_lost,
    container_state,
    container_status,
    fatal_problem,
    running_since,
    was_lost,
    why_hopeless,
)
from cotenant.kube.pods import (
    Manifest,
)
from cotenant.kube.programs import PROBE, PROBE_REPORT

PROBE_TOKENS = 4
PROBE_PROMPT = "Count to ten."


def why_no_completion(
    connection: PodConnection, model: str, tokens: int = PROBE_TOKENS, prompt: str = PROBE_PROMPT
) -> str | None:
    """Return None if the server produced tokens within the connection's time limit."""
    request = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
    }
    try:
        status, body = connection.post("/v1/chat/completions", request)
    except TimeoutError:
        return f"no completion within {connection.timeout} s"
    except BROKEN_CONNECTION:
        return "its port does not answer"
    text = body.decode(errors="replace")
    if status != HTTPStatus.OK:
        return f"it answers HTTP {status}: {text[:200]}"
    try:
        if json.loads(text)["usage"]["completion_tokens"] > 0:
            return None
    except (ValueError, KeyError, TypeError):
        pass
    return f"its answer holds no tokens: {text[:200]}"


_COMPLETION_LIMIT_S = 30
_POLL_S = 0.25


class AttemptPods:
    """A pod is known by its part in the run: a tenant's name, `collector`, `load` and so on."""

    def __init__(
        self,
        cluster: Cluster,
        plan: RunPlan,
        attempt: AttemptId,
        log_file: Callable[[str], str] | None = None,
    ) -> None:
        """`log_file` gives the name under which a part's whole log will be kept."""
        self._log_file = log_file
        self._cluster, self._plan, self._attempt = cluster, plan, attempt
        self._namespace = plan.site.namespace

    @property
    def parts(self) -> list[str]:
        tenants = [tenant.name for tenant in self._plan.tenants]
        daemon = [MPS] if self._plan.mode.mps_daemon else []
        servers = dict.fromkeys([*tenants, *map(self._front, tenants)])
        probes = [WATCHER, CANARY] if self._plan.fault_cases else []
        return [*servers, *daemon, *probes, LOAD, COLLECTOR]

    def pod(self, part: str) -> Manifest | None:
        if not self._is_operated(part):
            return self._cluster.pod(self._namespace, self._attempt.name(part))
        pods = self._cluster.pods(self._attempt.labels | {PART_LABEL: part})
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)

    def log(self, part: str) -> bytes:
        """Return the part's log.

        An operator's container is restarted as soon as it crashes, so its log from before that,
        which holds the cause, comes first.
        """
        where = self._namespace, self._name(part)
        latest = self._cluster.log(*where)
        earlier = self._cluster.log(*where, previous=True) if self._is_operated(part) else b""
        # While a container waits for its restart, both are the same log.
        return earlier if earlier.startswith(latest) else earlier + latest

    def is_running(self, part: str) -> bool:
        return container_state(self.pod(part)) == "running"

    def live_pod(self, part: str) -> Manifest:
        """Fails, with the cause and the end of the log, if the pod cannot or can no longer run."""
        pod = self.pod(part)
        patience = {"grace": GPU_UNSCHEDULABLE_GRACE} if self._plan.on_gpu else {}
        problem = why_hopeless(pod, self._cluster.events, **patience)
        if problem or pod is None:
            self._require_not_lost(part, pod)
            raise self._failure(part, f"The pod of {part} failed: {problem}")
        return pod

    def require_not_lost(self, part: str) -> None:
        """Raise `CutOffError` if the part's pod was ended from outside."""
        self._require_not_lost(part, self.pod(part))

    def _require_not_lost(self, part: str, pod: Manifest | None) -> None:
        if not was_lost(pod, is_ours=part in (COLLECTOR, LOAD, MPS)):
            return
        if are_all_lost(self._cluster, self._attempt):
            raise CutOffError(ALL_PODS_LOST)
        problem = fatal_problem(pod, datetime.now(UTC))
        raise CutOffError(f"The pod of {part} was ended from outside: {problem}")

    def why_not_ready(self, tenant: str) -> str | None:
        """None once a tenant completes a request. Fails if waiting longer is of no use."""
        parts = dict.fromkeys([tenant, self._front(tenant)])
        made = self._operated_object(tenant) if self._is_operated(tenant) else self.live_pod(tenant)
        since = datetime.fromisoformat(made["metadata"]["creationTimestamp"])
        place = next(each.index for each in self._plan.tenants if each.name == tenant)
        limit_s = self._plan.for_place(place).startup_limit_s
        pull_limit_s = self._plan.site.image_pull_limit_s
        reason: str | None
        advice = ""
        if not all(map(self.pod, parts)):
            reason = "its operator has not made its pods"
        elif not all(starts := [running_since(self.live_pod(part)) for part in parts]):
            reason, limit_s = "its container has not started", pull_limit_s
            advice = ". If its image takes longer to pull, raise the site's `image_pull_limit_s`"
        else:
            reason = self.why_no_completion(tenant)
            # An operator's pods start anew when they crash, which must not prolong this for ever.
            since = min(max(filter(None, starts)), since + timedelta(seconds=pull_limit_s))
        if reason and (datetime.now(UTC) - since).total_seconds() > limit_s:
            message = f"{tenant} was not ready within {limit_s} s: {reason}{advice}"
            raise self._failure(tenant, message)
        return reason

    def why_no_completion(self, tenant: str, tokens: int = PROBE_TOKENS) -> str | None:
        with self.client(tenant, tokens) as request:
            return request()

    @contextmanager
    def client(self, tenant: str, tokens: int) -> Iterator[Callable[..., str | None]]:
        """Yield a function that sends a prompt, and returns None or why the request failed.

        Its requests share one port-forward.
        """
        dial = self._dial(self._front(tenant), self._plan.engine.port)
        with closing(PodConnection(dial, _COMPLETION_LIMIT_S + tokens // 4)) as connection:
            yield partial(
                why_no_completion, connection, self._plan.workload_of(tenant).name, tokens
            )

    def why_not_serving(self, tenant: str, tokens: int) -> str | None:
        """As `why_no_completion`, but fails if the tenant's pod has died."""
        self.live_pod(tenant)
        return self.why_no_completion(tenant, tokens)

    def await_ready(self, tenant: str, on_poll: Callable[[], None] = lambda: None) -> None:
        while self.why_not_ready(tenant):
            on_poll()
            # A GPU's server takes minutes, on a cluster that others use too.
            time.sleep(1 if self._plan.on_gpu else _POLL_S)

    def metrics_page(self, tenant: str) -> str | None:
        """None if the engine has none, or does not answer."""
        if not (metrics := self._plan.engine.metrics):
            return None
        return self._page(tenant, metrics.port or self._plan.engine.port, metrics.path)

    def engine_version(self, tenant: str) -> str | None:
        """Return the version that the tenant's engine states, or None if it states none in time."""
        engine, text = self._plan.engine, None
        if engine.version_page:
            text = self._page(self._front(tenant), engine.port, engine.version_page)
        elif engine.version_args:
            command = [self._plan.engine_runtime.program, *engine.version_args]
            with suppress(CommandTimeoutError):
                text = self.execute(tenant, command)
        return stated_version(text or "", engine.version_pattern)

    def url(self, tenant: str) -> str:
        address = self.live_pod(self._front(tenant))["status"]["podIP"]
        host = f"[{address}]" if ":" in address else address
        return f"http://{host}:{self._plan.engine.port}"

    def await_running(self, part: str) -> None:
        limit_s = self._plan.site.image_pull_limit_s
        deadline = time.monotonic() + limit_s
        while container_state(self.live_pod(part)) != "running":
            if time.monotonic() > deadline:
                raise CotenantError(f"The pod of {part} did not start in {limit_s} s")
            time.sleep(_POLL_S)

    @contextmanager
    def agent(self, part: str) -> Iterator[Agent]:
        self.await_running(part)

        def require_alive() -> None:
            self.live_pod(part)

        with closing(
            Agent(f"the {part} pod", self._dial(part, AGENT_PORT), require_alive)
        ) as agent:
            yield agent

    def execute(self, part: str, command: list[str]) -> str:
        return self._cluster.execute(self._namespace, self._name(part), command)

    def observe(
        self, cpu_state_script: str, pod_uids: Mapping[str, str] | None = None
    ) -> dict[str, Observation]:
        """Of every tenant, by name. `pod_uids` are those of the pods that became ready."""
        node = self._plan.site.node
        on_node = self._cluster.pods({NODE_LABEL: node})
        strangers = [
            pod["metadata"]["name"] for pod in on_node if not belongs_to(pod, self._attempt)
        ]
        look = ["sh", "-c", cpu_state_script]
        if self._plan.on_gpu:
            strangers += foreign_gpu_pods(self._cluster, node)
            look = ["python3", PROBE, "look", PROBE_REPORT]
        observations = {}
        for name in (tenant.name for tenant in self._plan.tenants):
            pod = self.pod(name)
            state, restarts = container_state(pod), 0
            if pod:
                # An operator replaces a pod that dies, and the new one counts from 0.
                replaced = (pod_uids or {}).get(name) not in (None, pod["metadata"]["uid"])
                restarts = container_status(pod).get("restartCount", 0) + replaced
            try:
                printed = self.execute(name, look) if state == "running" else ""
            except CommandTimeoutError as error:
                # The checks that need its output are then inconclusive, and are stored as such.
                printed = str(error)
            observations[name] = Observation(state, restarts, strangers, printed)
        return observations

    def _failure(self, part: str, message: str) -> CotenantError:
        """Return an error that adds the telling lines of the part's log to `message`."""
        if excerpt := log_excerpt(self.log(part).decode(errors="replace")):
            message += f"\n{excerpt}"
            if self._log_file:
                message += f"\nThe teardown keeps the whole log as {self._log_file(part)}"
        return CotenantError(message)

    def _page(self, part: str, port: int, path: str) -> str | None:
        try:
            with closing(PodConnection(self._dial(part, port), _COMPLETION_LIMIT_S)) as connection:
                status, body = connection.get(path)
        except BROKEN_CONNECTION:
            return None
        return body.decode(errors="replace") if status == HTTPStatus.OK else None

    def _is_operated(self, part: str) -> bool:
        ours = (COLLECTOR, LOAD, MPS, WATCHER, CANARY)
        return self._plan.engine.operator is not None and part not in ours

    def _front(self, tenant: str) -> str:
        return frontend_of(tenant) if self._plan.engine.operator else tenant

    def _name(self, part: str) -> str:
        pod = self.pod(part) if self._is_operated(part) else None
        return str(pod["metadata"]["name"]) if pod else self._attempt.name(part)

    def _operated_object(self, tenant: str) -> Manifest:
        assert self._plan.engine.operator
        api_version, kind = (
            self._plan.engine.operator.object[key] for key in ("apiVersion", "kind")
        )
        labels = self._attempt.labels | {PART_LABEL: tenant}
        found = self._cluster.objects(api_version, kind, self._namespace, labels)
        if not found:
            raise CotenantError(f"The {kind} of {tenant} was deleted")
        if (status := found[0].get("status", {})).get("state") == "failed":
            causes = [each.get("message", "") for each in status.get("conditions", [])]
            raise CotenantError(f"The {kind} of {tenant} failed: {' '.join(causes)}")
        return found[0]

    def _dial(self, part: str, port: int) -> Callable[[], socket.socket]:
        return partial(self._cluster.connect, self._namespace, self._name(part), port)


_MEMORY = "volcano.sh/vgpu-memory"


def in_volcano_units(cluster: Cluster, site: Site, tenant: Tenant) -> Tenant:
    """Return the tenant with its memory in the node's units, if it asks Volcano for it in MiB."""
    asked_mib = tenant.container.get("resources", {}).get("limits", {}).get(_MEMORY)
    if asked_mib is None or asked_mib != tenant.grant.memory_limit_mib:
        return tenant
    offered = NodeFacts.of(existing_node(cluster, site.node)).resources.get(_MEMORY, 0)
    total_mib = sum(device.memory_mib for device in site.devices)
    # Rounded down, so that shares which fill a GPU still fit on it.
    if not (units := asked_mib * offered // total_mib):
        raise CotenantError(
            f"{site.node} offers {offered} units of {_MEMORY} for its {total_mib} MiB, so "
            f"{tenant.name} would get none for its {asked_mib} MiB. Check Volcano's plugin and its "
            "gpuMemoryFactor"
        )
    container = merge(tenant.container, {"resources": {"limits": {_MEMORY: units}}})
    return tenant.model_copy(update={"container": container})
