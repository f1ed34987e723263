"""The timeline of one fault trial: a baseline, the injection, the watch, a last completion."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec

from cotenant.analysis.fault_effects import LOOP_OUTPUT, Harm, Span, harm_to, parse_watch, span_of
from cotenant.analysis.fault_proof import OffenderFacts
from cotenant.analysis.gpu_state import parse_outside
from cotenant.cluster.channel import Agent
from cotenant.cluster.naming import COLLECTOR, MPS, WATCHER
from cotenant.cluster.pod_status import ending_of
from cotenant.errors import CotenantError
from cotenant.orchestration.run import LiveAttempt
from cotenant.spec.faults import FaultCase

_REPLY_TOKENS = 16
_COMPLETION_LIMIT_S = 30
# A first one to warm up, and two that show whether a server's output is always the same.
_BASELINE_COMPLETIONS = 3
_WAIT_LIMIT_S = 120
_POLL_S = 0.5


class TrialWatch:
    """`servers` are loaded by the watcher's pod, and each of `loops` is a pod of its own."""

    def __init__(
        self,
        attempt: LiveAttempt,
        case: FaultCase,
        servers: Sequence[str],
        loops: Sequence[str],
        stack: ExitStack,
    ) -> None:
        self._attempt, self._case, self._servers = attempt, case, servers
        self._offender_name = attempt.plan.offender.name
        parts = [COLLECTOR, self._offender_name, *loops, *([WATCHER] if servers else [])]
        self._agents = {part: stack.enter_context(attempt.pods.agent(part)) for part in parts}
        self._collector = self._agents.pop(COLLECTOR)
        self._offender = self._agents.pop(self._offender_name)
        self._facts: dict[str, Any] = {}

    @property
    def facts(self) -> OffenderFacts:
        return msgspec.convert(self._facts, OffenderFacts)

    def baseline(self) -> str | None:
        """Sets the neighbours to work. Returns why they are not healthy, if they are not."""
        plan, pods = self._attempt.plan, self._attempt.pods
        tokens = min(_REPLY_TOKENS, plan.params.output_tokens)
        request = {"limit_s": _COMPLETION_LIMIT_S, "tokens": tokens, "extra": plan.engine.request}
        servers = {
            name: request | {"model": plan.workload_of(name).name, "url": pods.url(name)}
            for name in self._servers
        }
        for part, agent in self._agents.items():
            agent.call("begin", trial=self._case.name, servers=servers if part == WATCHER else {})
        time.sleep(plan.suite.fault_baseline_s)
        deadline = time.monotonic() + _WAIT_LIMIT_S
        while True:
            states = [
                item for agent in self._agents.values() for item in agent.call("progress").items()
            ]
            if sick := [f"{name}: {each['problem']}" for name, each in states if each["problem"]]:
                return "; ".join(sick)
            slow = [name for name, each in states if each["completed"] < _BASELINE_COMPLETIONS]
            if not slow or time.monotonic() > deadline:
                return f"{', '.join(slow)} completed too little" if slow else None
            time.sleep(_POLL_S)

    def xids(self, uuids: Sequence[str]) -> Mapping[str, list[int] | None]:
        return dict(self._collector.call("xids", uuids=uuids)) if uuids else {}

    def inject(self) -> Span:
        """Returns when the watch has ended, and a hog has stopped."""
        fault, asked_ns = self._case.fault, self._now_ns()
        self._ask_offender("inject")
        deadline = time.monotonic() + _WAIT_LIMIT_S
        while not self.facts.has_acted(fault) and time.monotonic() < deadline:
            if fault == "terminate_busy" and self.facts.busy_ns and "mps" not in self._facts:
                self._facts["mps"] = self._terminate()
            time.sleep(_POLL_S)
            self._ask_offender("state")
        time.sleep(self._attempt.plan.suite.fault_watch_s)
        self._ask_offender("stop")
        self._keep(self._offender_name, msgspec.json.encode(self._facts))
        return span_of(fault, self.facts, asked_ns, self.facts.stopped_ns or self._now_ns())

    def harms(self, span: Span) -> dict[str, Harm]:
        harms: dict[str, Harm] = {}
        for part, agent in self._agents.items():
            try:
                harms |= self._harms_seen_by(part, agent, span)
            except CotenantError as error:
                # A loop's record dies with it. The watcher's death says nothing of the servers.
                if part == WATCHER or ending_of(self._attempt.pods.pod(part)) is None:
                    raise
                harms[part] = Harm(survived=False, error=str(error).partition("\n")[0])
        return harms

    def _harms_seen_by(self, part: str, agent: Agent, span: Span) -> dict[str, Harm]:
        # A loop's CUDA error is for good, and only an operator starts a container again.
        pods, is_operated = self._attempt.pods, self._attempt.plan.engine.operator
        hopeful = [name for name in self._servers if is_operated or pods.is_running(name)]
        file = agent.call(
            "finish", since_ns=span.until_ns, limit_s=_COMPLETION_LIMIT_S, may_recover=hopeful
        )
        self._keep(part, content := agent.fetch(file))
        expected = None if part == WATCHER else LOOP_OUTPUT
        exchanges = parse_watch(content, f"{self._case.name} of {part}").exchanges
        return {name: harm_to(own, span, expected) for name, own in exchanges.items()}

    def _ask_offender(self, action: str) -> None:
        if "container_out_of_memory" in self._facts:
            return
        try:
            self._facts |= self._offender.call(action)
        except CotenantError:
            if (ended := ending_of(self._attempt.pods.pod(self._offender_name))) is None:
                raise
            self._facts["container_out_of_memory"] = ended.get("reason") == "OOMKilled"
            self._facts["ended_ns"] = self._now_ns()

    def _terminate(self) -> object:
        pids = [
            process.pid
            for gpu in parse_outside(self._collector.call("inspect")).now.gpus
            for process in gpu.processes or []
            if process.tenant == self._offender_name
        ]
        with self._attempt.pods.agent(MPS) as daemon:
            return daemon.call("terminate", pids=pids)

    def _now_ns(self) -> int:
        return int(self._collector.call("clock")["time_ns"])

    def _keep(self, part: str, content: bytes) -> None:
        self._attempt.keep_if_possible("records", f"faults/{self._case.name}/{part}.json", content)
