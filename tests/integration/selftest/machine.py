"""A machine with the stand-in driver and no Kubernetes, on which the real self-check runs."""

import contextlib
import json
import os
import subprocess
import sys
import threading

import psutil

from cotenant.selftest.archive import build_archive
from cotenant.selftest.judging import judge_file
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant
from tests.gpu.nvml_stub import NvmlStub
from tests.gpu.nvml_view import nvml_gpus

QUICK = {"baseline_s": 0.1, "watch_s": 0.1, "hog_s": 2, "stress_s": 2, "copy_sizes_mib": [1, 2]}
# Long limits keep a busy test machine from counting as a GPU that hangs.
LONG_LIMITS = {"limit_s": 500, "stage_limit_s": 200}
CONTAINER = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc", "--net"]
_MARK = "STAND_IN_MACHINE"


class Machine:
    """A machine with two stand-in A100s.

    A test can change NVML's report of each GPU through `distort`, and CUDA's behaviour through
    `driver`.
    """

    def __init__(self, folder):
        self.folder, self.result = folder, folder / "result.json"
        self.driver = Driver(folder / "driver", self._grant, on_change=self.update_nvml)
        self.driver.power_follows_load = True
        self.nvml = NvmlStub(folder / "nvml")
        self.distort = lambda gpu: None
        self.grant = Grant(uuids=tuple(self.driver.uuids))
        self.env = self.nvml.env | {
            "LD_LIBRARY_PATH": f"{self.driver.folder}/lib:{self.nvml.env['LD_LIBRARY_PATH']}",
            "PATH": f"{self.driver.folder}/bin:{os.defpath}",
            _MARK: str(folder),
        }
        self._stopping, self._in_nvml = threading.Event(), None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.driver)
            updater = threading.Thread(target=self._keep_updating)
            updater.start()
            stack.callback(updater.join)
            stack.callback(self._stopping.set)
            stack.callback(self._kill_what_is_left)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, *stages, before=(), python=sys.executable, env=None, **settings):
        """Start the self-check, with only `stages` if any are named. It cannot import cotenant."""
        archive = self.folder / "selftest.pyz"
        archive.write_bytes(build_archive(QUICK | LONG_LIMITS | settings))
        self.update_nvml()
        only = [f"--only={stage}" for stage in stages]
        return subprocess.Popen(
            [*before, python, "-S", archive, self.result, *only],
            env=self.env | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *stages, **options):
        """Run the self-check, and return each assumption by its name."""
        process = self.start(*stages, **options)
        self.stderr = process.communicate(timeout=600)[1]
        self.exit_code = process.returncode
        assert self.processes_left() == []
        if options.get("before") != CONTAINER:
            # The stand-in's host is the tests' own PID namespace, which may be a container's.
            self.result.write_text(json.dumps(self.content() | {"in_container": False}))
        return self.judged()

    def content(self):
        return json.loads(self.result.read_text())

    def stages(self):
        return {name: each.get("status") for name, each in self.content()["stages"].items()}

    def judged(self):
        return {each.assumption: each for each in judge_file(self.result)[1]}

    def processes_left(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.folder):
                    found.append(process)
        return found

    def update_nvml(self):
        with self.driver.lock:
            gpus = nvml_gpus(self.driver, {})
            for gpu in gpus:
                self._add_stress(gpu)
                self.distort(gpu)
            if gpus != self._in_nvml:
                self.nvml.write(gpus)
                self._in_nvml = gpus

    def _add_stress(self, gpu):
        """Charge each process with its own stress kernels, as NVML does."""
        on_gpu = self.driver.processes_on(gpu.uuid)
        use_pct = {self.driver.node_pid(each.caller): each.stress_pct()[0] for each in on_gpu}
        for process in gpu.processes:
            process.sm_pct = min(100, use_pct.get(process.pid, process.sm_pct))

    def _grant(self, _pod):
        return self.grant

    def _keep_updating(self):
        while not self._stopping.wait(0.1):
            self.update_nvml()

    def _kill_what_is_left(self):
        for process in self.processes_left():
            with contextlib.suppress(psutil.Error):
                process.kill()


def with_status(assumptions, status):
    return {name for name, each in assumptions.items() if each.status == status}
