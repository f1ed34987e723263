"""Runs the GPU probe through its DAG on the stand-in GPUs. Its values say nothing of hardware."""

import pytest

from tests.support.probe_jobs import by_probe, stored, values


@pytest.mark.long
def test_each_pod_copies_to_a_gpu_of_its_own(stack):
    runtimes = stack.site["runtimes"] | {"gpu-bandwidth": stack.site["runtimes"]["collector"]}
    stack.copy_site("probed", runtimes=runtimes)
    options = {"gpu-bandwidth": {"size_mib": [1], "copies": 3}}
    conf = {"site": "probed", "probes": list(options), "probe_options": options, "pods": 2}
    run = stack.trigger("node_probe", **conf)
    assert run.ending() == "success", stored(run, "node_jobs")
    found = values(run, "gpu-bandwidth", "bandwidth_gb_per_s")
    assert {row["device_kind"] for row in found} == {"gpu"}
    assert {row["labels"]["gpu"] for row in found} == {gpu["uuid"] for gpu in stack.site["devices"]}
    for rows in (by_probe(run)["gpu-bandwidth"]["manifests"], stored(run, "node_job_files")):
        assert "LD_LIBRARY_PATH" in str(rows)
        assert stack.site["env"]["LD_LIBRARY_PATH"] not in str(rows)
