"""The program that runs a batch job, as a real process around real jobs."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from cotenant.common.retry import wait_until
from tests.support.pod_programs import PROGRAMS


class Job:
    def __init__(self, log, command, python, env):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}/progress", log
        with log.open("wb") as output:
            runner = [python, PROGRAMS / "job_runner.py", str(port), "", *command]
            self.process = subprocess.Popen(runner, stdout=output, env=os.environ | env)

    def get(self, **query):
        return httpx.get(self.url, params=query, trust_env=False)

    def reach(self, steps):
        def has_reached():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return any(done >= steps for _, done in self.get().json()["reports"])

        assert wait_until(has_reached, 120, 0.05), self.log.read_text()
        return self.get().json()


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*command, python=sys.executable, **env):
        jobs.append(Job(tmp_path / f"{len(jobs)}.log", command, python, env))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.terminate()
        job.process.wait(30)


def test_real_bars_add_up_over_epochs_without_the_downloads_and_evaluations(start):
    script = """if True:
        import time
        from tqdm import tqdm
        for _ in tqdm(range(70), unit="B", unit_scale=True, mininterval=0): pass
        for epoch in range(2):
            for _ in tqdm(range(20), mininterval=0, leave=False): time.sleep(0.005)
            for _ in tqdm(range(300), desc="Evaluating", mininterval=0): pass
        last = tqdm(total=20, mininterval=0)
        last.update(7)
        time.sleep(600)
    """
    job = start(sys.executable, "-c", script)
    answer = job.reach(47)
    times, steps = zip(*answer["reports"], strict=True)
    assert steps[-1] == 47
    assert (list(times), list(steps)) == (sorted(set(times)), sorted(set(steps)))
    assert times[-1] <= answer["now_ns"]
    assert job.get(since_ns=times[-2] + 1).json()["reports"] == answer["reports"][-2:]
    assert job.get(since_ns="soon").status_code == 400


def test_output_that_a_pipe_would_hold_back_is_seen_at_once(start):
    # Python ignores PYTHONUNBUFFERED with -E, and so buffers as a C program does.
    script = "import time; print('step 1'); print('step 2'); time.sleep(600)"
    assert start(sys.executable, "-E", "-c", script).reach(2)["reports"][-1][1] == 2


def test_a_signal_reaches_the_job_whose_status_and_last_words_are_passed_on(start):
    script = "trap 'echo saved; exit 7' TERM; echo step 1; echo step 2 >&2; sleep 600 & wait"
    job = start("sh", "-c", script)
    job.reach(2)
    job.process.send_signal(signal.SIGTERM)
    assert job.process.wait(30) == 7
    assert re.findall(r"^(?:step \d|saved)$", job.log.read_text(), re.M) == [
        *("step 1", "step 2", "saved")
    ]


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        (["sh", "-c", "echo step 1; echo step 5"], 0, "status 0 after 5 steps"),
        (["sh", "-c", r"printf '\377%9000000s'; kill -9 $$"], 137, "signal 9 before any step"),
        (["no-such-program"], 127, "no-such-program cannot be started"),
    ],
)
def test_a_job_that_ends_by_itself_says_how(start, command, status, cause):
    job = start(*command)
    assert job.process.wait(60) == status
    assert cause in job.log.read_text(errors="replace")[-300:]


@pytest.mark.long
def test_the_example_really_learns_and_never_falls_back_to_the_cpu(start):
    from cotenant.stack.pytorch import PYTORCH

    PYTORCH.install()
    command = ["python3", PROGRAMS / "tiny_training.py"]
    job = start(*command, python=PYTORCH.python, COTENANT_DEVICE="cpu", OMP_NUM_THREADS="1")
    job.reach(200)
    printed = job.log.read_text()
    losses = [float(each) for each in re.findall(r"^step \d+ loss (\S+)\n", printed, re.M)]
    assert "threads: 1" in printed
    assert max(losses[-10:]) < 0.5 * losses[0]
    without_gpu = start(*command, python=PYTORCH.python, COTENANT_DEVICE="cuda")
    assert without_gpu.process.wait(120) == 1
    assert "cannot use CUDA" in without_gpu.log.read_text()
