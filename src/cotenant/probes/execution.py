"""One execution of a probe: starts its pods, follows them, and closes its rows."""

import logging
from collections.abc import Callable
from typing import Any

from cotenant.common.errors import CotenantError
from cotenant.common.retry import wait_until
from cotenant.config.probe_templates import Probe
from cotenant.jobs.job import Attempt
from cotenant.kube.pods import Create
from cotenant.probes.following import FollowedPod
from cotenant.probes.planned_probe import PlannedProbe, ProbePod
from cotenant.probes.pods import PodPlacement, pod_name_part, probe_pod
from cotenant.probes.runner import SHUTDOWN_GRACE_S, RunnerConfig, runner_config
from cotenant.probes.store import ProbeOwner, ProbeRow, StoredLog

logger = logging.getLogger(__name__)
_POLL_S = 0.3
# How long a pod may take to stop: the runner's own grace period, and time for the node to notice.
STOP_LIMIT_S = SHUTDOWN_GRACE_S + 15
# Fetches a probe's tools for a site whose pods cannot pull an image, and returns their PATH.
InstallTools = Callable[[Probe], str]


class Execution:
    """One run of a probe within an attempt, with its pods and its rows in the warehouse."""

    def __init__(self, attempt: Attempt[Any], planned: PlannedProbe) -> None:
        self._attempt, self.planned = attempt, planned
        owner = ProbeOwner(attempt.job.id_column, attempt.job.id, attempt.number)
        self.row = ProbeRow(attempt.job.warehouse, owner, planned.name)
        self.pods: dict[str, FollowedPod] = {}
        self._tools = ""

    @classmethod
    def resumed(cls, attempt: Attempt[Any], planned: PlannedProbe) -> "Execution | None":
        """Return the execution that an earlier task has left open, or None if there is none."""
        execution = cls(attempt, planned)
        if not execution.row.is_open():
            return None
        started = execution.row.pod_names()
        for pod in (pod for pod in planned.pods if pod.name in started):
            execution._follow(pod, execution._runner(pod))
        return execution

    def open(self) -> None:
        """Record that the probe has started, with its options and its template."""
        planned, site = self.planned, self._attempt.plan.site
        self.row.open(
            shape=planned.shape,
            site=site.name,
            device_kind=site.device.kind,
            options=planned.options,
            addons=[each.settings for each in planned.addons],
            template=planned.probe.model_dump(mode="json"),
            storage=planned.storage,
        )

    def fetch_tools(self, install: InstallTools) -> None:
        """Install the probe's tools, if the site cannot pull its image.

        Call it under the lease, since unpacking them uses cores that a run could be measuring.
        """
        if self.planned.fetched:
            self._tools = install(self.planned.probe)

    def start(
        self, pod: ProbePod, place: PodPlacement, create: Create, **setting: Any
    ) -> FollowedPod:
        """Create one of the probe's pods and follow it. `setting` goes to the pod's runner."""
        attempt, runner = self._attempt, self._runner(pod, program_folder=self._tools, **setting)
        manifest = probe_pod(attempt.plan, attempt.identity, self.planned, pod, runner, place)
        self.row.add_manifest(manifest)
        if refusal := attempt.job.cluster.refusal(manifest):
            raise CotenantError(f"the cluster refuses its pod {pod.name}: {refusal}")
        self.row.pod(pod.name).open(pod.role)
        followed = self._follow(pod, runner)
        create(pod_name_part(self.planned, pod), manifest)
        return followed

    def poll(self) -> None:
        """Read each pod's state, and store its new log lines."""
        for pod in self.pods.values():
            pod.poll()

    def wait(self, is_reached: Callable[[], bool], limit_s: float = float("inf")) -> None:
        """Follow the pods until `is_reached` is true, or for at most `limit_s` seconds."""

        def poll_and_check() -> bool:
            self.poll()
            return is_reached()

        wait_until(poll_and_check, limit_s, _POLL_S)

    def finish(self, cause: str | None = None) -> str | None:
        """Stop the pods, close the rows, and return why the probe has failed, or None.

        A `cause` from the caller takes the place of the pods' own failures.
        """
        pods = self.pods.values()
        self.poll()
        for pod in pods:
            pod.tell_to_stop()
        self.wait(lambda: not any(pod.is_running for pod in pods), STOP_LIMIT_S)
        failures = [
            f"{pod.name}: {failure}" if len(self.planned.pods) > 1 else failure
            for pod in self.planned.pods
            if pod.name in self.pods and (failure := self._close(pod, cause))
        ]
        self.row.close(failure := cause or "; ".join(failures[:3]) or None)
        # A pod that was still being set up could otherwise start during the next measurement.
        wait_until(lambda: all(pod.is_gone() for pod in pods), STOP_LIMIT_S, _POLL_S)
        if failure:
            logger.warning("The probe %s has failed: %s", self.planned.name, failure)
        else:
            logger.info("Stored the probe %s as %s", self.planned.name, self.row.probe_id)
        return failure

    def _close(self, pod: ProbePod, cause: str | None) -> str | None:
        return self.pods[pod.name].close(cause, self.planned.shape == "beside")

    def _name(self, pod: ProbePod) -> str:
        return self._attempt.identity.name(pod_name_part(self.planned, pod))

    def _runner(self, pod: ProbePod, **setting: Any) -> RunnerConfig:
        pod_setting = self.planned.setting(pod, pod=self._name(pod), **setting)
        return runner_config(self.planned.probe, self.planned.options, pod_setting)

    def _follow(self, pod: ProbePod, runner: RunnerConfig) -> FollowedPod:
        log = StoredLog(self.row.pod(pod.name), self.planned.probe)
        cluster, namespace = self._attempt.job.cluster, self._attempt.plan.site.namespace
        self.pods[pod.name] = FollowedPod(cluster, namespace, self._name(pod), runner, log)
        return self.pods[pod.name]
