"""Tests two causes of a failed engine start on the real node.

One is a model cache that the engine's user cannot write. The other is a container that the runtime
cannot create.
"""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import yaml
from kubernetes.config import new_client_from_config

from cotenant.kube import pod_status
from cotenant.kube.client import Cluster
from cotenant.kube.trial_pods import output_of_trial
from cotenant.stack.site_setup.site_doctor import diagnose_model_cache
from tests.node.harness import PYTHON, eventually
from tests.support.builders import gpu_plan

pytestmark = pytest.mark.long


@pytest.fixture
def cluster(harness):
    return Cluster(lambda: new_client_from_config(str(harness.node.kubeconfig)))


def test_a_cache_that_root_has_filled_is_refused_to_dynamos_user(
    harness, cluster, own_templates, tmp_path
):
    if harness.call("__import__('os').geteuid()") != 0:
        pytest.skip("a rootless node has only one user")
    cache = tmp_path / "cache"
    (model := cache / "hub/models--Qwen--Qwen3-4B").mkdir(parents=True)
    for folder, mode in {cache: 0o777, model.parent: 0o777, model: 0o755}.items():
        folder.chmod(mode)
    site = {
        "namespace": "default",
        "node": harness.node.name,
        "devices": gpu_plan().site.model_dump()["devices"],
        "host_paths": [*harness.node.host_paths(), str(Path(sys.base_prefix).resolve())],
        "runtimes": {"collector": {"image": harness.node.image, "program": PYTHON}},
        "hub": {"cache": {"host_path": str(cache)}},
    }
    own_templates("sites/here.yaml", yaml.safe_dump(site))
    plans = [gpu_plan("exclusive", site="here", engine=each) for each in ("vllm", "dynamo")]

    root, dynamo = diagnose_model_cache(plans, partial(output_of_trial, cluster))
    assert (root.result, dynamo.result) == ("ok", "failed")
    assert "user 1000 cannot write the model cache (/var/cache/hub/hub/models--Qwen" in dynamo[2]

    model.chmod(0o777)
    [fixed] = diagnose_model_cache(plans[1:], partial(output_of_trial, cluster))
    assert (fixed.result, fixed[2]) == ("ok", "user 1000 can write it")
    assert sorted(cache.rglob("*")) == [model.parent, model]


def test_a_container_that_the_runtime_cannot_create_is_given_up(harness, cluster, monkeypatch):
    monkeypatch.setattr(pod_status, "_SET_UP_GRACE", timedelta(seconds=3))
    # As with a CDI device that it does not know, the runtime refuses only the container.
    context = {"seccompProfile": {"type": "Localhost", "localhostProfile": "missing.json"}}
    container = {"name": "main", "image": harness.node.image, "securityContext": context}
    spec = {"containers": [container | {"command": ["true"]}], "restartPolicy": "Never"}
    harness.api().create_namespaced_pod(
        "default", {"metadata": {"name": "uncreatable"}, "spec": spec}
    )
    try:
        cause = eventually(
            lambda: pod_status.why_cannot_run(
                cluster.pod("default", "uncreatable"), cluster.events
            ),
            "the pod is given up",
        )
    finally:
        cluster.delete_pod("default", "uncreatable")
    assert cause.startswith("its container cannot be created: ")
    assert "missing.json" in cause
