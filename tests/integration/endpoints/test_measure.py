"""`cotenant measure` with the real AIPerf and Postgres, on servers whose true timings are known."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from cotenant.common.paths import home_dir
from cotenant.common.retry import wait_until
from cotenant.jobs.janitor import Unfinished
from cotenant.stack.pod_software import aiperf_python
from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.warehouse.tables import metadata
from tests.support.databases import new_database
from tests.support.running_servers import running_server, write_certificate

KEY = "sk-canary/0123456789abcdef"


def sets(**params):
    return [word for name, value in params.items() for word in ("--set", f"{name}={value}")]


def holders_of_the_key(state, *folders):
    """Return the files and the tables that hold the key."""
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    found = [file for file in files if b"canary/0123" in file.read_bytes()]
    with psycopg.connect(state.database_url(WAREHOUSE_ROLE)) as connection:
        query = "SELECT FROM {} t WHERE t::text LIKE '%canary/0123%'"
        return found + [
            n for n in metadata.tables if connection.execute(query.format(n)).fetchall()
        ]


def test_two_servers_are_loaded_together_and_their_key_is_stored_nowhere(
    cotenant, rows, state, monkeypatch, tmp_path
):
    monkeypatch.setenv("SECOND_KEY", KEY)
    keys = ("--api-key-env", "none", "--api-key-env", "SECOND_KEY")
    load = sets(concurrency=4, duration_s=3, output_tokens=8, slo_ttft_ms=5000)
    with (
        running_server(first_s=0.1, reply_s=0.3) as fast,
        running_server(first_s=0.4, reply_s=0.3, key=KEY, prefix="/b", models=["b"]) as slow,
    ):
        # The key is refused, and repeated, in one of the warm-up's requests.
        slow.expired = lambda: len(slow.keys) == 4
        code, out, err = cotenant(
            "measure", fast.url, f"{slow.url}/v1", *keys, *load, "--format=json"
        )
    [point] = json.loads(out)
    run_id = point["run_id"]
    assert code == (1 if point["flags"] else 0), err
    assert (point["origin"], point["mode"], point["verified"]) == ("measured", "external", False)
    assert (point["device_kind"], point["failed_requests"]) == ("unknown", 0)
    assert (set(fast.keys), set(slow.keys)) == ({None}, {f"Bearer {KEY}"})
    tenants = rows("SELECT * FROM results.tenant_points WHERE run_id = %s ORDER BY tenant", run_id)
    assert [(each["model"], each["concurrency"], each["share"]) for each in tenants] == [
        ("tiny", 2, None),
        ("b", 2, None),
    ]
    # Each server has also had two trial requests, and the warm-up's.
    assert [each["requests"] for each in tenants] == [len(fast.bodies) - 4, len(slow.bodies) - 3]
    assert (tenants[0]["ttft_p50_ms"] > 100, tenants[1]["ttft_p50_ms"] > 400) == (True, True)
    assert all(each["output_tokens"] == 8 * each["requests"] for each in tenants)
    [refused] = rows("SELECT * FROM results.requests WHERE run_id = %s AND NOT succeeded", run_id)
    assert "Bearer [API key]" in refused["error_message"]

    assert cotenant("report", run_id, "--out", tmp_path / "report.html")[0] == 0
    assert cotenant("export", run_id, "--out", tmp_path / "bundle")[0] == 0
    assert "canary" not in out + err
    assert holders_of_the_key(state, home_dir(), tmp_path) == []
    assert cotenant("history")[0] == 0


@pytest.mark.long
def test_a_mix_of_kinds_is_measured_over_https_and_its_bundle_imports(
    cotenant, rows, state, monkeypatch, tmp_path
):
    certificate = write_certificate(tmp_path / "own.pem")
    services = [{"rate": 4, "slo_ttft_ms": 5000}, {"concurrency": 2, "inputs": 3}, {"rate": 3}, {}]
    load = sets(services=json.dumps(services), duration_s=4, output_tokens=8, slo_latency_ms=4000)
    with (
        running_server(first_s=0.1, reply_s=0.2, certificate=certificate) as chat,
        running_server("embedding", ["e"], reply_s=0.2, certificate=certificate) as embedder,
        running_server("rerank", ["r"], reply_s=0.3, prefix="/r") as reranker,
        running_server("transcription", ["t"], reply_s=0.4) as listener,
    ):
        embedder.dimensions = 4096
        urls = [each.url for each in (chat, embedder, reranker, listener)]
        with command(*urls, *load, SSL_CERT_FILE=str(certificate)) as process:
            out, err = process.communicate()
    [run] = rows("SELECT * FROM results.runs WHERE model = 'tiny,e,r,t'")
    query = "SELECT * FROM results.tenant_points WHERE run_id = %s ORDER BY tenant"
    tenants = rows(query, run["run_id"])
    print(out, err)
    assert [each["kind"] for each in tenants] == ["chat", "embedding", "rerank", "transcription"]
    assert [each["failed_requests"] for each in tenants] == [0] * 4
    assert [tenants[0]["requests"], tenants[2]["requests"]] == [16, 12]
    assert [each["latency_p50_ms"] for each in tenants] == pytest.approx([300, 200, 300, 400], 0.3)
    assert tenants[1]["inputs_per_s"] == pytest.approx(3 * tenants[1]["requests_per_s"])
    assert [each["tokens_per_s"] for each in tenants[1:]] == [None] * 3

    assert cotenant("export", run["run_id"], "--out", tmp_path / "bundle")[0] == 0
    monkeypatch.setenv("COTENANT_WAREHOUSE_URL", new_database(state))
    assert cotenant("migrate")[0] == 0
    assert cotenant("import", tmp_path / "bundle")[0] == 0
    assert cotenant("report", "--out", tmp_path / "report.html")[0] == 0


@contextmanager
def command(*arguments, **env):
    with subprocess.Popen(
        [Path(sys.executable).with_name("cotenant"), "measure", *arguments],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.long
@pytest.mark.parametrize("end", ["ctrl_c", "stop", "kill"])
def test_an_interrupted_command_keeps_its_points_and_leaves_nothing(cotenant, rows, engine, end):
    load = sets(concurrency=1, duration_s=2, trials=20, output_tokens=4)
    points = "SELECT * FROM results.points JOIN results.runs r USING (run_id) WHERE r.model = %s"
    with (
        running_server(models=[end], reply_s=0.2, key=KEY) as server,
        command(server.url, *load, COTENANT_API_KEY=KEY) as process,
    ):
        assert wait_until(lambda: rows(points, end), 200, poll_s=0.5), process.stderr.read()
        children = psutil.Process(process.pid).children(recursive=True)
        scratch = Path(children[0].cwd())
        assert not any(KEY in " ".join(each.cmdline()) for each in children)
        # Neither the janitor nor another command takes the run for dead.
        assert (Unfinished(engine).runs(), Unfinished(engine).sites()) == ([], [])
        assert cotenant("history")[0] == 0
        assert rows(points, end)[0]["status"] == "running"
        if end == "stop":
            assert cotenant("stop")[0] == 0
        else:
            process.send_signal(signal.SIGINT if end == "ctrl_c" else signal.SIGKILL)
        assert process.wait(60) == (-signal.SIGKILL if end == "kill" else 130)
        assert wait_until(lambda: not (any(map(is_alive, children)) or scratch.exists()), 30, 0.2)
    cotenant("history")
    assert rows(points, end)[0]["status"] == ("failed" if end == "kill" else "stopped")


@pytest.mark.long
def test_a_file_of_prompts_is_sent_unforced_and_kept_out_of_the_bundle(cotenant, tmp_path):
    prompts = tmp_path / "ours.jsonl"
    prompts.write_text("".join(f'{{"text": "Our secret plan {at}"}}\n' for at in range(30)))
    load = sets(rates=4, duration_s=3, force_output_length=False, dataset=prompts, device="L4")
    with running_server(tokens=5, reply_s=0.2, rejects=["ignore_eos", "min_tokens"]) as server:
        [point] = json.loads(cotenant("measure", server.url, *load, "--format", "json")[1])
    assert (point["requests"], point["device"], "short_outputs" in point["flags"]) == (
        12,
        "L4",
        False,
    )
    assert "Our secret plan" in str(server.bodies[-1])
    assert cotenant("export", point["run_id"], "--out", tmp_path / "bundle")[0] == 0
    files = (file for file in (tmp_path / "bundle").rglob("*") if file.is_file())
    assert [file for file in files if b"secret plan" in file.read_bytes()] == []


@pytest.mark.long
def test_closed_loops_whose_requests_fail_are_no_success(cotenant):
    load = sets(services="[{concurrency: 1}]", duration_s=2, output_tokens=4)
    with running_server(reply_s=0.1, fails=lambda count: count > 3 and count % 2) as server:
        code, _, err = cotenant("measure", server.url, *load)
    assert (code, "has the status failed" in err, "requests failed" in err) == (1, True, True)


@pytest.mark.long
def test_a_minimal_server_is_measured_with_no_hub_and_a_short_key_is_stored_nowhere(
    cotenant, state, tmp_path
):
    key, cache = "canary/0123", str(tmp_path / "cache")
    env = {"COTENANT_AIPERF_PYTHON": str(aiperf_python()), "COTENANT_API_KEY": key}
    env |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": cache}
    env["COTENANT_WAREHOUSE_URL"] = state.database_url(WAREHOUSE_ROLE)
    with running_server(models=(), tokens=5, reply_s=0.3, key=key) as server:
        url = server.url.replace("127.0.0.1", "localhost")
        with command(url, *sets(duration_s=3), "--format", "json", **env) as process:
            out, err = process.communicate()
    points = json.loads(out)
    assert [(each["load"], each["failed_requests"]) for each in points] == [(2, 0), (4, 0)], err
    assert not any("short_outputs" in each["flags"] for each in points)
    assert ("natural length" in err, "Making a tokenizer" in err) == (True, True)
    # The default tokenizer finds 0.8 words a token in this text, and a prompt has 128 tokens.
    words = [len(body["messages"][-1]["content"].split()) for body in server.bodies[-20:]]
    assert sum(words) / len(words) == pytest.approx(0.8 * 128, 0.1)
    bundle = tmp_path / "bundle"
    assert cotenant("export", points[0]["run_id"], "--out", bundle, "--anonymise")[0] == 0
    assert holders_of_the_key(state, home_dir(), bundle) == []
