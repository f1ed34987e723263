"""Runs probes on the embedded node through the real DAGs."""

import json
import time
from pathlib import Path

import psutil
import pytest
import yaml
from kubernetes import client
from kubernetes.config import new_client_from_config

from cotenant.kube.lease import LEASE_NAMESPACE, NodeLease
from tests.support.airflow_ui import logged_in, trigger_by_form
from tests.support.probe_jobs import by_probe, stored, values
from tests.support.real_stack import NIMBLE, PLANTED_ENV, DagRun, eventually

ONCE = {"samples": 1, "interval_s": 1}
BRIEF = {
    "hwloc": {},
    "vmstat": ONCE,
    "iostat": ONCE,
    "pidstat": ONCE,
    "fio": {"size_mib": 16, "duration_s": 1, "block_kib": [1024]},
    "stress-ng": {"stressors": ["cpu"], "duration_s": 1},
    "iperf3": {"duration_s": 1, "directions": ["send"]},
    "mpi-pingpong": {"largest_kib": 1, "seconds_per_size": 0.01},
    "custom": {"command": ["printf", "%s\\n", "answer 42 {{7*7}}$(HOME)"]},
}
TICKING = {"custom": {"command": "echo tick 1", "samples": 600, "pause_s": 1}}
SAMPLING = {"probes": ["vmstat"], "probe_options": {"vmstat": ONCE}}


@pytest.fixture(autouse=True)
def _leaves_the_node_free(stack):
    yield
    assert stack.leftovers() == []


def write_site(stack, name, runtimes=(), **probes):
    """Write a copy of the site with these probe settings and runtimes, and return its name."""
    site = stack.site | {"probes": stack.site["probes"] | probes, "env": PLANTED_ENV}
    site["runtimes"] = site["runtimes"] | dict(runtimes)
    (stack.home / f"templates/sites/{name}.yaml").write_text(yaml.safe_dump(site))
    return name


def start_ticking_probe(stack, **conf):
    """Start a probe that prints a tick each second, and return its run after two ticks."""
    run = stack.trigger("node_probe", **{"probes": ["custom"], "probe_options": TICKING, **conf})
    eventually(lambda: len(stored(run, "probe_values")) >= 2)
    return run


def assert_interrupted(run, *phrases):
    """Check that the probe's first attempt was interrupted, and return the ticks that it stored.

    The job resumes by itself, so this waits for the second attempt and then stops the job.
    """
    eventually(lambda: len(stored(run, "probes")) == 2)
    run.stack.command("stop", run.run_id)
    [probe] = [row for row in stored(run, "probes") if row["attempt"] == 1]
    assert (probe["status"], probe["cut"]) == ("failed", True)
    assert all(phrase in probe["failure"] for phrase in phrases), probe["failure"]
    ticks = [row for row in values(run, "custom", "tick") if row["probe_id"] == probe["probe_id"]]
    assert [row["section"] for row in ticks] == list(range(1, len(ticks) + 1))
    assert len(ticks) >= 2
    assert all(row["cut"] for row in ticks)
    return ticks


def test_a_probe_of_one_pod_and_one_of_two_store_their_values(stack):
    options = {name: BRIEF[name] for name in ("custom", "iperf3")}
    run = stack.trigger("node_probe", probes=list(options), probe_options=options)
    assert run.ending() == "success", stored(run, "node_jobs")
    assert [(row["value"], row["unit"]) for row in values(run, "custom", "answer")] == [
        (42, "{{7*7}}$(HOME)")
    ]
    [sent] = values(run, "iperf3", "throughput_gbit_per_s")
    assert (sent["pod"], sent["labels"]["worker"]) == ("launcher-1", "worker-1")
    assert sent["value"] > 0


@pytest.mark.long
def test_all_nine_probes_that_need_no_gpu_run_in_one_job(stack):
    run = stack.trigger("node_probe", probes=list(BRIEF), probe_options=BRIEF)
    assert run.ending() == "success", stored(run, "node_jobs")
    probes, found = by_probe(run), stored(run, "probe_values")
    assert {row["probe"] for row in found} == set(probes) == set(BRIEF)
    assert {(row["status"], row["cut"]) for row in probes.values()} == {("succeeded", False)}
    assert {(row["node"], row["device_kind"]) for row in found} == {(stack.site["node"], "cpu")}
    pods = stored(run, "probe_pods")
    assert len(pods) == len(stored(run, "probe_logs")) == 11
    assert all(pod["started_at"] < pod["ended_at"] and pod["image"] for pod in pods)
    assert [len(probes[name]["manifests"]) for name in ("fio", "mpi-pingpong")] == [1, 2]
    scratch = Path(stack.site["probes"]["storage"]["host_path"])
    assert str(scratch) in probes["fio"]["storage"]
    assert not list(scratch.glob(f"*{probes['fio']['job_id'].hex[:12]}*"))


@pytest.mark.long
def test_a_failed_probe_loses_no_other_and_only_it_is_repeated(stack):
    late = {"probes": ["custom", "vmstat"], "probe_options": TICKING | {"vmstat": ONCE}}
    run = stack.trigger("node_probe", time_limit_s=8, **late)
    assert run.ending() == "failed"
    assert (by_probe(run)["custom"]["status"], by_probe(run)["custom"]["cut"]) == ("failed", True)
    assert len(values(run, "custom", "tick")) >= 2
    assert by_probe(run)["vmstat"]["status"] == "succeeded"
    failure = stored(run, "node_jobs")[0]["failure"]
    assert failure.startswith("custom: ")
    assert "time limit" in failure
    assert "vmstat" not in failure
    run.clear("validate")
    eventually(lambda: by_probe(run)["custom"]["attempt"] == 2)
    assert run.ending() == "failed"
    assert sorted((row["probe"], row["attempt"]) for row in stored(run, "probes")) == [
        *[("custom", 1), ("custom", 2), ("vmstat", 1)]
    ]


@pytest.mark.long
def test_a_pod_that_is_deleted_keeps_its_sections(stack):
    run = start_ticking_probe(stack)
    stack.delete_pod("probe-custom-main-1")
    assert_interrupted(run, "it was deleted")


@pytest.mark.long
def test_the_teardown_stores_what_a_killed_task_had_not_read(stack):
    run = start_ticking_probe(stack)
    task = psutil.Process(run.get("/taskInstances/probes")["pid"])
    task.suspend()
    time.sleep(4)
    before = len(values(run, "custom", "tick"))
    task.kill()
    assert len(assert_interrupted(run, "its task ended before it did")) >= before + 2


@pytest.mark.long
def test_the_janitor_cleans_up_after_a_crash(stack):
    run = start_ticking_probe(stack)
    task = psutil.Process(run.get("/taskInstances/probes")["pid"])
    task.suspend()
    for task_id in ("verdict", "teardown", "probes"):
        path = f"{run.path}/taskInstances/{task_id}"
        stack.http.patch(path, json={"new_state": "success"}).raise_for_status()
    task.kill()
    run.ending()
    lease = stack.cluster.lease(LEASE_NAMESPACE, stack.site["node"])
    stack.cluster.write_lease(lease | {"spec": lease["spec"] | {"leaseDurationSeconds": 1}})
    assert stack.leftovers()
    assert stack.trigger("janitor").ending() == "success"
    probe = by_probe(run)["custom"]
    assert (probe["status"], probe["cut"]) == ("failed", True)
    assert len(values(run, "custom", "tick")) >= 2


@pytest.mark.long
def test_a_log_is_complete_across_the_kubelets_rotation(stack):
    script = "yes 0123456789012345678901234567890123456789 | head -n 25000; echo round 1"
    options = {"custom": {"command": ["sh", "-c", script], "samples": 14, "pause_s": 2}}
    run = stack.trigger("node_probe", probes=["custom"], probe_options=options, time_limit_s=900)
    logs = stack.home / "node"
    rotated = eventually(
        lambda: list(logs.glob("**/pod-logs/*/main/0.log.*")) or run.get()["end_date"]
    )
    assert isinstance(rotated, list)
    assert run.ending() == "success", stored(run, "node_jobs")
    [log] = stored(run, "probe_logs")
    assert log["content"].count("\n| 0123456789") == 14 * 25000
    assert len(values(run, "custom", "round")) == 14


@pytest.mark.long
def test_pods_that_cannot_run_fail_early_with_the_cause(stack):
    required = ["--set", "probes=iperf3", "--set", "one_per_node=required"]
    refused = stack.command("run", "node_probe", *required, expect=2).stderr
    assert "probes: {nodes: [NAME, ...]}" in " ".join(refused.split())
    site = write_site(stack, "wider", {"hwloc": {"image": "NOT AN/image"}}, nodes=["gone"])
    absent = {"custom": {"command": "no-such-tool"}}
    conf = {"probes": ["iperf3", "hwloc", "custom"], "probe_options": absent}
    try:
        run = stack.trigger("node_probe", site=site, one_per_node="required", **conf)
        assert run.ending() == "failed"
        oversized = write_site(stack, "wider", resources={"requests": {"cpu": "4096"}})
        unscheduled = stack.trigger("node_probe", site=oversized, **SAMPLING)
        assert unscheduled.ending() == "failed"
    finally:
        write_site(stack, "wider")
    failures = {
        name: row["failure"] for name, row in (by_probe(run) | by_probe(unscheduled)).items()
    }
    assert "needs 2 of the nodes" in failures["iperf3"]
    assert "gone is not in the cluster" in failures["iperf3"]
    assert "its image's name is not valid" in failures["hwloc"]
    assert "exit code 127" in failures["custom"]
    assert "Insufficient cpu" in failures["vmstat"]
    assert by_probe(unscheduled)["vmstat"]["nodes"] is None


@pytest.mark.long
def test_add_ons_reach_the_containers_that_they_are_aimed_at(stack, tmp_path):
    core = client.CoreV1Api(new_client_from_config(str(stack.admin_kubeconfig)))
    named = {"metadata": {"name": tmp_path.name[-20:].replace("_", "x")}}
    name = named["metadata"]["name"]
    core.create_namespaced_config_map("cotenant", named | {"data": {"a": "from_map 1"}})
    core.create_namespaced_secret("cotenant", named | {"stringData": {"b": "hunter2"}})
    folder = str(tmp_path)
    site = write_site(
        stack, "open", config_maps=[name], secrets=[name], writable_host_paths=[folder]
    )
    only_custom = {"probes": ["custom"]}
    disk = {"addon": "volume-host-path", "source": folder, "path": "/mnt/disk", "writable": True}
    addons = [
        {"addon": "volume_config_map", "source": name, "path": "/mnt/map", **only_custom},
        {
            "addon": "volume_secret",
            "source": name,
            "path": "/mnt/key",
            "containers": "main-2",
            **only_custom,
        },
        {"addon": "volume_empty", "path": "/mnt/tmp", **only_custom},
        {"addon": "commands", "before": "echo made 7 > /mnt/tmp/x", **only_custom},
        {"addon": "timing", "containers": ["launcher"]},
        disk | {"probes": ["fio"], "measure": True},
        disk | {"containers": ["worker"]},
        {"addon": "commands", "after": "echo done > /mnt/disk/after", "containers": ["worker"]},
    ]
    script = "cat /mnt/map/a; echo; cat /mnt/tmp/x; echo secrets $(ls /mnt/key | wc -l)"
    options = {key: BRIEF[key] for key in ("iperf3", "fio")}
    options["custom"] = {"command": ["sh", "-c", script]}
    conf = {"probes": list(options), "probe_options": options, "addons": addons, "pods": 2}
    run = stack.trigger("node_probe", site=site, **conf)
    assert run.ending() == "success", stored(run, "node_jobs")
    seen = {
        metric: [row["value"] for row in values(run, "custom", metric)]
        for metric in ("from_map", "made", "secrets")
    }
    assert seen == {"from_map": [1, 1], "made": [7, 7], "secrets": [0, 1]}
    timed = {
        (row["probe"], row["pod"])
        for row in stored(run, "probe_values")
        if row["metric"] == "elapsed_s"
    }
    assert timed == {("iperf3", "launcher-1")}
    assert by_probe(run)["fio"]["storage"] == f"the node's folder {folder}"
    assert [file.name for file in tmp_path.iterdir()] == ["after"]
    assert "hunter2" not in str(
        [stored(run, view) for view in ("probes", "probe_logs", "node_job_files")]
    )


@pytest.mark.long
def test_the_form_runs_the_probes_that_are_left_in_it(stack):
    with logged_in(stack) as browser:
        run_id = trigger_by_form(browser, stack, "node_probe", dropping=["vmstat"], time_limit_s=90)
    run = DagRun(stack, "node_probe", run_id)
    assert run.ending() == "success", stored(run, "node_jobs")
    assert list(by_probe(run)) == ["hwloc"]


@pytest.mark.long
def test_a_job_waits_while_a_run_holds_the_node(stack):
    (lease := NodeLease(stack.cluster, stack.site["node"], "theirs", "a measurement")).try_acquire()
    try:
        run = stack.trigger("node_probe", **SAMPLING)
        run.await_task("lease", "deferred")
        assert stack.leftovers() == [stack.site["node"]]
    finally:
        lease.release()
    assert run.ending() == "success"


@pytest.mark.long
def test_probes_span_a_benchmark_and_a_failed_one_does_not_fail_the_run(stack, tmp_path):
    options = {"pidstat": {"interval_s": 1}, "custom": {"command": "false"}}
    watched = {"probes": ["pidstat", "vmstat", "custom"], "probe_options": options}
    run = stack.trigger("bench_cpu_shared", **NIMBLE | {"duration_s": 60}, **watched)
    assert run.ending() == "success", run.stored()
    probes, [point] = {row["probe"]: row for row in run.stored("probes")}, run.stored("points")
    assert {name: row["status"] for name, row in probes.items()} == {
        "pidstat": "succeeded",
        "vmstat": "succeeded",
        "custom": "failed",
    }
    for pod in (pod for pod in run.stored("probe_pods") if pod["probe"] != "custom"):
        assert pod["started_at"] < point["window_start"] < point["window_end"] < pod["ended_at"]
    busy = [row for row in run.stored("probe_values") if row["metric"] == "tenant_cpu_pct"]
    assert {row["labels"]["tenant"] for row in busy} == {"tenant-1", "tenant-2"}
    [row], bundle = run.stored(), tmp_path / "bundle"
    stack.command("export", row["run_id"], "--out", bundle, "--anonymise")
    stack.command("verify", bundle)
    assert json.loads((bundle / "settings.json").read_text())["probes"] == sorted(probes)
    home, stack.home = stack.home, tmp_path / "another home"
    try:
        stack.command("import", bundle)
        assert "cpu_shared" in stack.command("sql", "SELECT mode FROM results.runs").stdout
    finally:
        stack.command("down")
        stack.home = home


@pytest.mark.long
def test_a_benchmarks_probes_are_stored_when_the_run_fails(stack):
    run = stack.trigger("bench_unpinned", **NIMBLE, probes=["vmstat"])
    assert run.ending() == "failed"
    assert [(row["status"], row["cut"]) for row in run.stored("probes")] == [("succeeded", False)]
    assert run.stored("probe_values")
