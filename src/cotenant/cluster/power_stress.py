"""Starts and stops a stress in its pod, and tells whether it did any work."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from uuid import uuid4

from cotenant.cluster.agent_pods import PYTHON
from cotenant.cluster.naming import COLLECTOR
from cotenant.cluster.programs import PROGRAMS_DIR, WORK_DIR
from cotenant.errors import CotenantError
from cotenant.spec.power_plan import PowerPlan, Stress
from cotenant.spec.templates import Runtime

STRESS = "stress"
STRESS_SCRIPT = f"{PROGRAMS_DIR}/stress.sh"
# The driver first compiles a GPU's kernels.
_START_LIMIT_S = 60
_HAS_BEGUN = re.compile(r"^stressing$|dispatching hogs", re.M)


def stress_runtime(plan: PowerPlan) -> Runtime:
    return plan.run.runtime(COLLECTOR, PYTHON) if plan.on_gpu else plan.stress_ng


def stress_command(plan: PowerPlan, stress: Stress) -> list[str]:
    """It ends by itself, should nobody be left to stop it."""
    device, program = plan.site.device, stress_runtime(plan).program
    level, limit_s = str(stress.level), str(plan.params.stress_s + 2 * _START_LIMIT_S)
    if device.uuid:
        return [program, f"{PROGRAMS_DIR}/gpu_stress.py", device.uuid, stress.load, level, limit_s]
    options = ["--taskset", ",".join(map(str, device.cores)), "--timeout", limit_s]
    return [program, *options, f"--{stress.load}", level, "--metrics-brief"]


def gpu_rounds(output: str) -> int:
    """Return the rounds of work that gpu_stress.py has reported, or 0."""
    return _count(r"^(\d+) rounds$", output)


def _count(pattern: str, output: str) -> int:
    found = re.search(pattern, output, re.M)
    return int(found[1]) if found else 0


class StressRun:
    def __init__(
        self, plan: PowerPlan, stress: Stress, execute: Callable[[list[str]], str]
    ) -> None:
        """`execute` gives what a command prints in the stress pod."""
        self._plan, self._stress, self._execute = plan, stress, execute
        self._folder = f"{WORK_DIR}/{uuid4().hex}"
        self.unit = "rounds" if plan.on_gpu else "bogo ops"
        self.output = ""

    @contextmanager
    def running(self) -> Iterator[None]:
        """The stress runs from before the block to after it, or this fails."""
        self._execute(self._script("start", *stress_command(self._plan, self._stress)))
        deadline = time.monotonic() + _START_LIMIT_S
        while (state := self._ask("look")) == "running" and not _HAS_BEGUN.search(self.output):
            if time.monotonic() > deadline:
                raise self._failure(f"did not begin in {_START_LIMIT_S} s")
            time.sleep(0.2)
        if state == "running":
            yield
            state = self._ask("stop")
        if state == "running":
            raise self._failure("does not stop")
        if state != "stopped 0":
            how, _, status = state.partition(" ")
            raise self._failure(
                f"{'ended early' if how == 'ended' else 'failed'} with status {status}"
            )

    def work(self) -> float:
        if self._plan.on_gpu:
            work = gpu_rounds(self.output)
        else:
            work = _count(rf"\] {re.escape(self._stress.load)} +(\d+) +[\d.]+ ", self.output)
        if not work:
            raise self._failure("did no work")
        return float(work)

    def _script(self, action: str, *words: str) -> list[str]:
        return ["sh", STRESS_SCRIPT, action, self._folder, *words]

    def _ask(self, action: str) -> str:
        printed = self._execute(self._script(action))
        state, _, self.output = printed.partition("\n")
        if not re.fullmatch(r"running|(stopped|ended) \d+", state):
            self.output = printed
            raise self._failure("was lost with its pod")
        return state

    def _failure(self, what: str) -> CotenantError:
        tail = "\n".join(self.output.strip().splitlines()[-8:])
        said = f". The end of its output:\n{tail}" if tail else ""
        return CotenantError(f"The stress {self._stress.load} at {self._stress.level} {what}{said}")
