"""Runs unlike services together on the real stack, each with a small model from the hub."""

import json

import pytest

from cotenant.common.paths import bundled_dir

EXAMPLE = bundled_dir() / "include/examples/services.yaml"
TOKEN_METRICS = ("tokens_per_s", "ttft_p50_ms", "itl_p50_ms")


@pytest.fixture(scope="module", autouse=True)
def _brief_suite(stack):
    stack.copy_template("suites/quick", "brief", fault_baseline_s=1, fault_watch_s=2)


def by_service(rows):
    return {row["service"]: row for row in rows}


def test_chat_embedding_and_rerank_share_the_device_and_each_is_a_victim(stack, tmp_path):
    run = stack.trigger(
        "bench_cpu_quota",
        services=[
            {"name": "chat", "model": "nimble", "output_tokens": 4, "slo_ttft_ms": 9000},
            {"name": "search", "model": "sentence-transformers/all-MiniLM-L6-v2", "rate": 2}
            | {"inputs": 2, "slo_latency_ms": 9000},
            {"name": "ranker", "model": "cross-encoder/ms-marco-MiniLM-L6-v2", "rate": 1}
            | {"inputs": 3, "slo_latency_ms": 0.01},
        ],
        input_tokens=16,
        suite="brief",
        duration_s=10,
        faults=["kill_busy"],
        victims=["server"],
    )
    assert run.ending() == "success", run.stored()
    [point], services = run.stored("points"), by_service(run.stored("service_points"))
    assert (point["verified"], point["slo_met"], point["tokens_per_s"]) == (True, False, None)
    verdicts = {name: (row["kind"], row["slo_met"]) for name, row in services.items()}
    assert verdicts == {
        "chat": ("chat", True),
        "search": ("embedding", True),
        "ranker": ("rerank", False),
    }
    assert all(services["chat"][name] > 0 for name in TOKEN_METRICS)
    for name, requests, inputs in (("search", 20, 2), ("ranker", 10, 3)):
        row = services[name]
        assert (row["requests"], row["failed_requests"]) == (requests, 0)
        assert row["inputs_per_s"] == pytest.approx(inputs * row["requests_per_s"])
        assert {row[metric] for metric in TOKEN_METRICS} == {None}
    faults = by_service(run.stored("service_faults"))
    assert {name: row["trials"] for name, row in faults.items()} == {
        "chat": 2,
        "search": 1,
        "ranker": 1,
    }
    assert {row["failed_requests"] for row in faults.values()} == {0}
    stack.command("export", point["run_id"], "--out", tmp_path / "bundle")
    stack.command("verify", tmp_path / "bundle")
    assert stack.leftovers() == []


def test_transcription_runs_beside_a_training_job(stack):
    services = [
        {"name": "speech", "model": "openai/whisper-tiny", "audio_s": 3, "slo_latency_ms": 30_000},
        {"name": "training", "model": "tiny-training"},
    ]
    run = stack.trigger("bench_cpu_partition", services=services, duration_s=12)
    assert run.ending() == "success", run.stored()
    found = by_service(run.stored("service_points"))
    speech, training = found["speech"], found["training"]
    assert (speech["slo_met"], speech["failed_requests"]) == (True, 0)
    assert speech["real_time_factor"] == pytest.approx(speech["latency_p50_ms"] / 3000, rel=0.5)
    assert training["steps_per_s"] > 0
    assert {training[name] for name in ("requests", "latency_p50_ms", "slo_met")} == {None}
    assert stack.leftovers() == []


@pytest.mark.long
def test_one_command_compares_two_modes_for_the_example_against_each_service_alone(stack):
    params = [f"services={EXAMPLE}", "modes=[cpu_shared, cpu_quota]", "faults=compute_hog"]
    params += ["victims=server"]
    options = [word for each in params for word in ("--set", each)]
    printed = stack.command("run", "compare_modes", *options, "--wait", "--format", "json").stdout
    rows = [row for row in json.loads(printed) if row["arm"] in ("cpu_shared", "cpu_quota")]
    assert {(row["arm"], row["service"], row["baseline"]) for row in rows} == {
        (mode, service, f"alone_{service}")
        for mode in ("cpu_shared", "cpu_quota")
        for service in ("chat", "search", "ranker")
    }
    for row in rows:
        assert row["met"] == (row["latency_ms"] <= row["limit_ms"])
        assert row["slowdown"] == pytest.approx(row["latency_ms"] / row["alone_latency_ms"])
    [study] = stack.rows("SELECT study_id FROM results.studies ORDER BY started_at DESC LIMIT 1")
    query = "SELECT DISTINCT arm, service FROM results.service_faults WHERE study_id = %s"
    assert len(stack.rows(query, study["study_id"])) == 6
