"""The pods of a fault trial: the offender, compute loops, the canary and the servers' watcher.

Who is in each tenant's place during the fault trials, and making them fresh.
"""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Literal

from cotenant.benchmark.deploy.manifests import tenant_objects, tenant_pod
from cotenant.benchmark.metrics.gpu_state import parse_outside
from cotenant.benchmark.plan.mig_instances import needs_instance
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.tenant_plan import Tenant
from cotenant.benchmark.plan.tenants import restarted
from cotenant.benchmark.run import RunAttempt
from cotenant.benchmark.steps.deploy import fitted_to_node, mps_access, start_mps, start_tenant
from cotenant.common.errors import CotenantError
from cotenant.config.faults import Fault, VictimKind
from cotenant.config.templates import Runtime
from cotenant.kube.agents import PYTHON, Agent, agent_command, agent_pod
from cotenant.kube.cleanup import remove_parts
from cotenant.kube.gpu_access import with_gpus
from cotenant.kube.naming import CANARY, COLLECTOR, LOAD, MPS, WATCHER, AttemptId, frontend_of
from cotenant.kube.pods import Create, Manifest, host_volumes, with_container
from cotenant.kube.programs import with_programs

_AGENT = "fault_agent.py"
# More than it has cores, as a careless neighbour would.
_HOG_THREADS_PER_CORE = 2


def offender_pod(
    plan: RunPlan, attempt: AttemptId, tenant: Tenant, fault: Fault, mps: Manifest | None
) -> Manifest:
    settings = {"role": "offender", "fault": fault}
    if plan.on_gpu:
        return _in_place_of(plan, attempt, tenant, settings, mps)
    cap_mib = plan.offender_cap_mib
    threads = _HOG_THREADS_PER_CORE * len(plan.site.device.cores)
    own = {**settings, "cap_mib": cap_mib, "hog_threads": threads}
    capped = {"resources": {kind: {"memory": f"{cap_mib}Mi"} for kind in ("requests", "limits")}}
    return with_container(_in_place_of(plan, attempt, tenant, own, mps), capped)


def loop_pod(plan: RunPlan, attempt: AttemptId, tenant: Tenant, mps: Manifest | None) -> Manifest:
    settings = {"role": "loop", "name": tenant.name, "threads": tenant.grant.threads or 1}
    return _in_place_of(plan, attempt, tenant, settings, mps)


def canary_pod(plan: RunPlan, attempt: AttemptId, uuid: str) -> Manifest:
    """On that GPU or MIG instance, past every sharing layer."""
    settings = {"role": "loop", "name": CANARY, "threads": 1, "device_kind": "gpu"}
    pod = agent_pod(plan, attempt, CANARY, _AGENT, settings, host_volumes(plan))
    return with_gpus(plan, pod, uuid, "compute,utility")


def watcher_pod(plan: RunPlan, attempt: AttemptId) -> Manifest:
    """On the device's node, so that it has the offender's clock."""
    settings = {"role": "watcher", "cores": plan.site.load_cores}
    return agent_pod(plan, attempt, WATCHER, _AGENT, settings, host_volumes(plan))


def _in_place_of(
    plan: RunPlan, attempt: AttemptId, tenant: Tenant, settings: Manifest, mps: Manifest | None
) -> Manifest:
    """The tenant's own pod, with its name and its share, but running our program."""
    # A GPU engine's image has a Python, and is known to work under this mode.
    engines_own = Runtime(
        image=plan.for_place(tenant.index).engine_runtime.image, program="python3"
    )
    runtime = engines_own if plan.on_gpu else plan.runtime(COLLECTOR, PYTHON)
    command = agent_command(runtime, _AGENT, settings | {"device_kind": plan.mode.device_kind})
    stand_in = tenant.model_copy(update={"command": [*tenant.launcher, *command]})
    pod = with_container(tenant_pod(plan, attempt, stand_in, mps), {"image": runtime.image})
    return pod if plan.on_gpu else with_programs(pod, attempt)


logger = logging.getLogger(__name__)
_READY_LIMIT_S = 120
_POLL_S = 0.25


class FaultTrialPods:
    def __init__(self, attempt: RunAttempt, create: Create) -> None:
        self._attempt, self._plan, self._create = attempt, attempt.plan, create
        self._present: dict[str, VictimKind | Literal["other"]] = {
            tenant.name: "server" for tenant in self._plan.tenants
        }
        self._present[LOAD] = "other"
        self._mps_is_spoiled = False
        self._why_no_canary: str | None = None

    @property
    def neighbours(self) -> list[Tenant]:
        return [each for each in self._plan.start_order if each.name != self._plan.offender.name]

    def mark_mps_dirty(self) -> None:
        self._mps_is_spoiled = self._plan.mode.mps_daemon is not None

    def remove(self, parts: Iterable[str]) -> None:
        if not (leaving := [part for part in parts if part in self._present]):
            return
        fronts = [frontend_of(part) for part in leaving if self._plan.engine.operator]
        self._delete([*leaving, *fronts])
        for part in leaving:
            del self._present[part]

    def restore(self, kind: VictimKind) -> dict[str, float]:
        """Empties the offender's place and fills the others.

        Returns how long each new one took, without the time that it waited for the others.
        """
        started = time.monotonic()
        unfit = [
            each.name
            for each in self.neighbours
            if self._present.get(each.name) != kind
            or self._mps_is_spoiled
            or not self._attempt.pods.is_running(each.name)
        ]
        # Where no plan can choose the GPU, a fresh pod may land on the canary's.
        is_placed = self._plan.offender.grant.pinned or needs_instance(self._plan.offender)
        in_the_way = [] if is_placed else [CANARY]
        self.remove([LOAD, self._plan.offender.name, *unfit, *in_the_way])
        if self._mps_is_spoiled:
            self._delete([MPS])
            start_mps(self._attempt, self._create)
            self._mps_is_spoiled = False
        if kind == "server" and WATCHER not in self._present:
            self._start(WATCHER, watcher_pod(self._plan, self._attempt.identity))
        clearing_s = time.monotonic() - started
        return {
            each.name: clearing_s + self._start_neighbour(each, kind)
            for each in self.neighbours
            if each.name in unfit
        }

    def start_offender(self, fault: Fault) -> None:
        attempt = self._attempt
        tenant = fitted_to_node(attempt, self._plan.offender)
        pod = offender_pod(self._plan, attempt.identity, tenant, fault, mps_access(attempt, tenant))
        self._present[tenant.name] = "other"
        start_tenant(attempt, tenant, [pod], self._create)

        def is_armed(offender: Agent) -> bool:
            state = offender.call("state")
            if "exit_code" in state:
                cause = state.get("error") or f"it exited with code {state['exit_code']}"
                raise CotenantError(f"The offender could not get ready: {cause}")
            return "armed" in state

        self._await(tenant.name, is_armed)

    def add_canary(self, busy_device: str) -> tuple[str | None, str | None]:
        """Its device; or, since a trial can do without one, why there is none."""
        spare = [each for each in self._plan.site.devices if each.name != busy_device]
        if not spare:
            return None, "the site has no other device"
        if CANARY not in self._present and not self._why_no_canary:
            try:
                self._start_canary(spare[-1].uuid)
            except CotenantError as error:
                logger.warning("Going on without a canary: %s", error)
                self._why_no_canary = str(error)
                self.remove([CANARY])
        if self._why_no_canary:
            return None, self._why_no_canary
        return spare[-1].name, None

    def _start_canary(self, uuid: str | None) -> None:
        with self._attempt.pods.agent(COLLECTOR) as collector:
            gpu = parse_outside(collector.call("inspect")).now.gpu(uuid)
        if gpu is None or gpu.foreign:
            raise CotenantError(f"{uuid} is absent or in use")
        target = gpu.mig_instances[0].uuid if gpu.mig_instances else gpu.uuid
        self._start(CANARY, canary_pod(self._plan, self._attempt.identity, target))
        self._await_loop(CANARY)

    def _start_neighbour(self, tenant: Tenant, kind: VictimKind) -> float:
        attempt, mps = self._attempt, mps_access(self._attempt, tenant)
        running = [each for each in self.neighbours if each.name in self._present]
        self._present[tenant.name], started = kind, time.monotonic()
        if kind == "server":
            sized = fitted_to_node(attempt, restarted(self._plan, tenant, running))
            # The objects before the last are the device's, and are still there.
            *_, own = tenant_objects(self._plan, attempt.identity, sized, mps)
            start_tenant(attempt, tenant, [own], self._create)
            attempt.pods.await_ready(tenant.name)
        else:
            own = loop_pod(self._plan, attempt.identity, fitted_to_node(attempt, tenant), mps)
            start_tenant(attempt, tenant, [own], self._create)
            self._await_loop(tenant.name)
        return time.monotonic() - started

    def _start(self, part: str, pod: Manifest) -> None:
        self._present[part] = "other"
        self._create(part, pod)

    def _await_loop(self, part: str) -> None:
        def is_ready(loop: Agent) -> bool:
            progress = loop.call("progress")[part]
            if progress["problem"]:
                raise CotenantError(f"The loop of {part} could not start: {progress['problem']}")
            return bool(progress["ready"])

        self._await(part, is_ready)

    def _await(self, part: str, is_ready: Callable[[Agent], bool]) -> None:
        with self._attempt.pods.agent(part) as agent:
            deadline = time.monotonic() + _READY_LIMIT_S
            while not is_ready(agent):
                if time.monotonic() > deadline:
                    raise CotenantError(f"{part} was not ready within {_READY_LIMIT_S} s")
                time.sleep(_POLL_S)

    def _delete(self, parts: list[str]) -> None:
        attempt = self._attempt
        for part in parts:
            attempt.save_log(part)
        remove_parts(attempt.job.fenced_cluster, self._plan, attempt.identity, parts)
