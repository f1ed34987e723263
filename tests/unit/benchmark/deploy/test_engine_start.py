"""A tenant's start as a run sees it: its time limits, its failures, and its engine's version."""

import json
import socket
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.metrics.engine import log_excerpt, stated_version
from cotenant.benchmark.steps.deploy import record_tenants
from cotenant.common.errors import CotenantError
from cotenant.kube.client import CommandTimeoutError
from cotenant.kube.pod_status import why_cannot_run
from tests.support.builders import ATTEMPT, gpu_plan
from tests.support.stub_server import serving

# What HAMi-core prints to stderr, at its default log level, in a process that has opened NVML.
HAMI_BEFORE = "[HAMI-core Msg(71:140:libvgpu.c:837)]: Initializing.....\n"
HAMI_AFTER = "[HAMI-core Msg(71:140:multiprocess_memory_limit.c:700)]: Calling exit handler 71\n"
NO_MEMORY = (
    "ValueError: Free memory on device cuda:0 (3.1/39.5 GiB) on startup is less than desired"
)
VLLM_FAILURE = "\n".join(
    [
        "(APIServer pid=1) WARNING 01-01 00:00:01 [utils.py:9] ImportError: No module named 'x'",
        "(EngineCore pid=90) ERROR 01-01 00:00:09 [core.py:9] Traceback (most recent call last):",
        "(EngineCore pid=90) ERROR 01-01 00:00:09 [core.py:9]     raise ValueError(",
        f"\x1b[0;36m(EngineCore pid=90)\x1b[0;0m ERROR 01-01 00:00:09 [core.py:9] {NO_MEMORY}",
        f"(EngineCore pid=90) {NO_MEMORY}",
        *['(APIServer pid=1)   File "/usr/lib/python3.12/contextlib.py", line 210'] * 60,
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
)


class StoppedClock(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _stop_the_clock(monkeypatch):
    for module in ("benchmark.deploy.deployment", "kube.pod_status"):
        monkeypatch.setattr(f"cotenant.{module}.datetime", StoppedClock)


def ago(seconds):
    return (StoppedClock.now() - timedelta(seconds=seconds)).isoformat()


def pod(age_s, **state):
    metadata = {"name": "p", "uid": "u", "creationTimestamp": ago(age_s)}
    return {"metadata": metadata, "status": {"containerStatuses": [{"image": "i", "state": state}]}}


def running(age_s, running_s):
    return pod(age_s, running={"startedAt": ago(running_s)})


def pulling(age_s):
    return pod(age_s, waiting={"reason": "ContainerCreating"})


class OnePod:
    """A cluster on which every part of a run is this pod."""

    previous_log = ""

    def __init__(self, found, log="", printed="", address=None, graph_age_s=0):
        self._pod, self._log, self._printed, self._address = found, log, printed, address
        self._graph = {"metadata": {"creationTimestamp": ago(graph_age_s)}}

    def pod(self, namespace, name):
        return self._pod

    def pods(self, labels):
        return [self._pod]

    def objects(self, *where):
        return [self._graph]

    def events(self, pod):
        return []

    def log(self, namespace, name, previous=False):
        return (self.previous_log if previous else self._log).encode()

    def execute(self, namespace, name, command):
        if isinstance(self._printed, Exception):
            raise self._printed
        return self._printed

    def connect(self, namespace, name, port):
        if not self._address:
            raise ConnectionError
        return socket.create_connection(self._address)


def deployment(cluster, engine="llamacpp"):
    run_plan = gpu_plan(model="smollm2-135m", engine=engine)
    return AttemptPods(cluster, run_plan, ATTEMPT, lambda part: f"logs/{part}.log")


@pytest.mark.parametrize(
    ("engine", "found", "reason"),
    [
        ("llamacpp", pulling(1700), "not started"),
        ("llamacpp", running(1700, 100), "does not answer"),
        ("vllm", running(2000, 800), "does not answer"),
    ],
)
def test_the_pull_does_not_count_towards_the_startup_limit(engine, found, reason):
    assert reason in deployment(OnePod(found), engine).why_not_ready("tenant-1")


@pytest.mark.parametrize(
    ("engine", "cluster", "message"),
    [
        ("vllm", OnePod(pulling(1900)), "1800 s: its container has not .*image_pull_limit_s"),
        ("llamacpp", OnePod(running(200, 130), "loading"), "(?s)120 s: its port does .*loading"),
        ("vllm", OnePod(running(1000, 910)), "within 900 s"),
        ("dynamo", OnePod(running(5, 1), graph_age_s=2800), "within 900 s"),
    ],
)
def test_the_pull_and_the_start_each_have_a_limit(engine, cluster, message):
    with pytest.raises(CotenantError, match=message):
        deployment(cluster, engine).why_not_ready("tenant-1")


def test_a_failed_start_shows_its_first_error_and_names_the_saved_log():
    cluster = OnePod(pod(60, terminated={"exitCode": 1}), VLLM_FAILURE)
    with pytest.raises(CotenantError) as failure:
        deployment(cluster, "vllm").why_not_ready("tenant-1")
    lines = str(failure.value).splitlines()
    assert lines[1:4] == ["The first errors in its log:", NO_MEMORY, "The end of its log:"]
    assert lines[-2].endswith("See root cause above.")
    assert lines[-1].endswith("logs/tenant-1.log")


@pytest.mark.parametrize("latest", ["", "starting\n", f"{NO_MEMORY}\n"])
def test_an_operators_container_that_was_restarted_still_shows_why_it_crashed(latest):
    cluster = OnePod(pod(60, terminated={"exitCode": 1}), latest)
    cluster.previous_log = f"{NO_MEMORY}\n"
    with pytest.raises(CotenantError) as failure:
        deployment(cluster, "dynamo").why_not_ready("tenant-1")
    assert str(failure.value).count(NO_MEMORY) == 1


def test_an_error_in_the_last_lines_is_not_quoted_twice():
    assert log_excerpt(f"{NO_MEMORY}\n" * 20).count("The first errors") == 0
    assert log_excerpt("") == ""


CDI = "CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=0"


def failed(seconds_ago, message=f"Error: {CDI}"):
    return {"reason": "Failed", "message": message, "firstTimestamp": ago(seconds_ago)}


@pytest.mark.parametrize(
    ("age_s", "events", "is_fatal"),
    [
        (60, [failed(55)], True),
        (600, [failed(2), failed(55, "Error: an earlier message")], True),
        (60, [], True),
        (10, [], False),
        (600, [failed(5)], False),
        (
            600,
            [failed(590, "Failed to pull image x"), failed(590, "Error: ErrImagePull"), failed(5)],
            False,
        ),
    ],
)
def test_a_container_that_cannot_be_created_is_given_up_after_a_grace(age_s, events, is_fatal):
    stuck = pod(age_s, waiting={"reason": "CreateContainerError", "message": CDI})
    cause = why_cannot_run(stuck, lambda _: events)
    assert CDI in cause if is_fatal else cause is None


def test_a_probe_that_does_not_end_leaves_its_reason_in_place_of_half_a_report():
    cluster = OnePod(running(9, 9), printed=CommandTimeoutError("python3 did not end"))
    cluster.pods = cluster.pods_on = lambda _: []
    assert deployment(cluster).observe("")["tenant-1"].printed == "python3 did not end"


class VersionPage(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"version": "0.31.0"}, separators=(",", ":")).encode()
        self.send_response(200 if self.path == "/version" else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def stored_versions(cluster, engine):
    """Return the versions that a run stores once its tenants are ready."""
    run_plan, versions = gpu_plan(model="smollm2-135m", engine=engine), {}
    attempt = SimpleNamespace(
        plan=run_plan,
        pods=AttemptPods(cluster, run_plan, ATTEMPT),
        measurements=SimpleNamespace(tenants=SimpleNamespace(note=lambda *_, **__: None)),
        add_versions=versions.update,
    )
    record_tenants(attempt)
    return versions


def test_vllms_version_comes_from_its_page_and_is_stored_with_its_pinned_flags():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), VersionPage)) as server:
        printed = f"{HAMI_BEFORE}0.31.0\n{HAMI_AFTER}"
        cluster = OnePod(running(9, 9), printed=printed, address=server.server_address)
        assert stored_versions(cluster, "vllm") == {
            "engine": "0.31.0",
            "engine_image": "i",
            "engine_tuning": "--max-num-batched-tokens 2048",
        }


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        ("sglang", "sglang version 0.5.21"),
        ("dynamo", "version 1.6.1 vllm 0.31.0"),
        ("llamacpp", "version: 9879 (3c585b3)"),
    ],
)
def test_only_the_engines_own_line_is_taken_for_its_version(engine, line):
    noise = f"{HAMI_BEFORE}libhook version 2.1\n"
    for printed, stored in [
        (f"{noise}{line}\n{HAMI_AFTER}", line),
        (noise + HAMI_AFTER, "unknown"),
        (CommandTimeoutError("it did not end"), "unknown"),
    ]:
        assert stored_versions(OnePod(running(9, 9), printed=printed), engine)["engine"] == stored


@pytest.mark.parametrize(
    "line",
    [
        "0.31.0",
        "version: 1 (3c585b3)",
        "sglang version 0.5.21",
        "ollama version is 0.5.1",
        "tgi 3.0.1",
    ],
)
def test_an_engine_without_a_pattern_has_its_usual_version_line_read(line):
    noise = f"INFO 01-01 00:00:01 [cuda.py:9] driver version 580\n{HAMI_BEFORE}"
    assert stated_version(f"{noise}{line}\n{HAMI_AFTER}", None) == line
    assert stated_version(noise + HAMI_AFTER, None) is None
