"""Times a power run's steps by the node's clock, and moves its samples into the warehouse."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.metrics.gpu_state import parse_host_view
from cotenant.benchmark.metrics.pod_output import Sample, parse_samples
from cotenant.common.errors import CotenantError
from cotenant.config.site import ModelStore, PrometheusMeters
from cotenant.jobs.node_job import NodeJob, NodeJobAttempt
from cotenant.kube.agents import Agent
from cotenant.kube.pods import COLLECTOR
from cotenant.power.params import StoreAccess
from cotenant.power.plan import PowerPlan, Stress
from cotenant.power.record.node_meters import series_in
from cotenant.power.record.prometheus import PrometheusReader
from cotenant.power.store.recordings import RecordingRows, Work, load_recording
from cotenant.power.train.recording import Step, check_recording

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PowerJob(NodeJob[PowerPlan]):
    """A power run, which records a device's power and trains models on the recording."""

    # Opens the site's Prometheus, given its queries, the node and the GPU's UUID.
    open_prometheus: Callable[
        [PrometheusMeters, str, str | None], AbstractContextManager[PrometheusReader]
    ]
    # Returns the address and credentials of the site's store for models.
    find_store_access: Callable[[ModelStore], StoreAccess]

    def attempt(self, number: int) -> "PowerAttempt":
        return PowerAttempt(self, number)


class PowerAttempt(NodeJobAttempt[PowerPlan]):
    """One attempt of a power run."""

    job: PowerJob


def pods_of(attempt: PowerAttempt) -> AttemptPods:
    return AttemptPods(attempt.job.cluster, attempt.plan.run, attempt.identity)


def rows_of(attempt: PowerAttempt) -> RecordingRows:
    return RecordingRows(attempt.job.warehouse, attempt.job.id, attempt.number)


def reads_prometheus(plan: PowerPlan) -> bool:
    """Tell whether the site has a Prometheus and the params ask for it."""
    return bool(plan.site.power.prometheus) and "prometheus" in plan.params.energy_sources


def fetch_samples(collector: Agent, batches_fetched: int = 0) -> tuple[list[Sample], int]:
    """Fetch the collector's samples, skipping the batch files already fetched.

    Return the samples and the total number of batches, to pass as `batches_fetched` next time.
    """
    files = collector.call("seal")["files"]
    parsed = (
        parse_samples(collector.fetch(file), file["name"]) for file in files[batches_fetched:]
    )
    return [sample for batch in parsed for sample in batch], len(files)


@contextmanager
def recorder_of(attempt: PowerAttempt) -> Iterator["Recorder"]:
    """Connect to the attempt's collector, and yield a `Recorder`."""
    with pods_of(attempt).agent(COLLECTOR) as collector:
        yield Recorder(attempt, collector)


class Recorder:
    """Adds steps and samples to an attempt's recording, going on from what is already stored."""

    def __init__(self, attempt: PowerAttempt, collector: Agent) -> None:
        self._attempt, self._collector, self._rows = attempt, collector, rows_of(attempt)
        progress = self._rows.progress()
        assert progress, "preflight begins the recording"
        self._details, self._steps, self._batches, _ = progress
        # The locked clock of the coming steps, or None if the device chooses its own.
        self.locked_mhz: int | None = None

    def clock_ns(self) -> int:
        return int(self._collector.call("clock")["time_ns"])

    def wait(self, seconds: float) -> tuple[float, float]:
        """Sleep, and return the start and the end of the wait in seconds by the node's clock."""
        start_s = self.clock_ns() / 1e9
        time.sleep(seconds)
        return start_s, self.clock_ns() / 1e9

    def add_pause(self, kind: Literal["idle", "rest"], span_s: tuple[float, float]) -> None:
        """Store a period without load: an idle measurement, or the pause after a stress."""
        self._add(Step(len(self._steps) + 1, kind, "", None, self.locked_mhz, *span_s))

    def add_stress(self, stress: Stress, span_s: tuple[float, float], work: Work) -> None:
        """Store a finished stress and its samples, then wait out and store the pause after it."""
        number = len(self._steps) + 1
        self._add(Step(number, "stress", stress.load, stress.level, self.locked_mhz, *span_s), work)
        at = f", {self.locked_mhz} MHz" if self.locked_mhz else ""
        logger.info("Step %d: %s at %d%s did %.0f %s", number, stress.load, stress.level, at, *work)
        self.store_samples()
        if rest_s := self._attempt.plan.params.rest_s:
            self.add_pause("rest", self.wait(rest_s))

    def store_samples(self) -> None:
        samples, self._batches = fetch_samples(self._collector, self._batches)
        self._rows.extend(series_in(samples, self._details), self._batches)

    def store_all(self) -> list[str]:
        """Store the collector's and Prometheus's readings, and return Prometheus's problems."""
        notes = self._store_prometheus()
        self.store_samples()
        return notes

    def collect(self) -> dict[str, str]:
        """Store all readings so far, and return the problems found in them, such as gaps, by name.

        Raise an error if no meter is valid.
        """
        notes, job = self.store_all(), self._attempt.job
        valid, flags = check_recording(load_recording(job.warehouse, job.id))
        flags |= {"prometheus": "; ".join(notes)} if notes else {}
        problems = [f"{name}: {reason}" for name, reason in flags.items()]
        if not any(each.source in job.plan.params.energy_sources for each in valid.meters):
            raise CotenantError(f"No meter can be trusted. {'; '.join(problems)}".strip())
        for problem in problems:
            logger.warning("Flagged %s", problem)
        return flags

    def _store_prometheus(self) -> list[str]:
        job, plan, site = self._attempt.job, self._attempt.plan, self._attempt.plan.site
        if not (self._steps and site.power.prometheus and reads_prometheus(plan)):
            return []
        try:
            with job.open_prometheus(site.power.prometheus, site.node, site.device.uuid) as reader:
                found = reader.read(self._steps[0].start_s, self._steps[-1].end_s, self.clock_ns)
        except CotenantError as error:  # The other meters may still be enough.
            return [str(error)]
        self._rows.extend([*found.meters, *found.features])
        return found.notes

    def _add(self, step: Step, work: Work | None = None) -> None:
        self._attempt.require_current()
        self._require_no_foreign_process()
        self._rows.add_step(step, work)
        self._steps.append(step)

    def _require_no_foreign_process(self) -> None:
        if not (device := self._attempt.plan.site.device).uuid:
            return
        gpu = parse_host_view(self._collector.call("inspect")).now.gpu(device.uuid)
        # A process without a name has ended. NVML lists a finished stress for a moment longer.
        if foreign := [str(each) for each in (gpu.foreign if gpu else []) if each.name]:
            raise CotenantError(f"{device.name} is in use by {', '.join(foreign)}")
