"""Runs stay on the cluster that `up` was given, whatever kubectl is pointed at later."""

import json

import pytest
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook

from cotenant.common.errors import InputError
from cotenant.orchestration import services
from cotenant.stack import lifecycle
from cotenant.stack.airflow.services import airflow_environment
from cotenant.stack.connections import connection_extra
from cotenant.stack.state import StackState

SERVERS = {"lab": "http://127.0.0.1:1", "production": "http://127.0.0.1:2"}


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path))
    path = tmp_path / "config"
    use_context(path, "lab")
    return path


def use_context(path, current):
    config = {
        "current-context": current,
        "contexts": [{"name": each, "context": {"cluster": each, "user": "u"}} for each in SERVERS],
        "clusters": [{"name": each, "cluster": {"server": url}} for each, url in SERVERS.items()],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    path.write_text(json.dumps(config))


def server_of_tasks(state, monkeypatch):
    name = "AIRFLOW_CONN_COTENANT_CLUSTER"
    monkeypatch.setenv(name, airflow_environment(state, "unused")[name])
    return KubernetesHook(conn_id="cotenant_cluster").get_conn().configuration.host


def test_tasks_and_commands_keep_the_context_that_was_current_at_up(kubeconfig, monkeypatch):
    state = StackState()
    lifecycle.pin_cluster(state, kubeconfig, lifecycle.context_to_pin(None, kubeconfig))
    state.save()
    use_context(kubeconfig, "production")
    lifecycle.pin_cluster(state, None, None)
    assert connection_extra("cotenant_cluster")["cluster_context"] == "lab"
    assert server_of_tasks(state, monkeypatch) == SERVERS["lab"]


def test_a_home_that_has_no_context_yet_gets_one_at_its_next_up(kubeconfig, monkeypatch):
    state = StackState(kubeconfig=str(kubeconfig))
    lifecycle.pin_cluster(state, None, None)
    use_context(kubeconfig, "production")
    assert server_of_tasks(state, monkeypatch) == SERVERS["lab"]


def test_repeating_up_after_a_change_of_context_asks_which_is_meant(kubeconfig):
    StackState(kubeconfig=str(kubeconfig), kube_context="lab").save()
    use_context(kubeconfig, "production")
    with pytest.raises(InputError, match="--context lab or --context production"):
        lifecycle.up(kubeconfig)


def test_a_context_that_the_file_lacks_is_named(kubeconfig):
    with pytest.raises(InputError, match="staging"):
        lifecycle.up(kubeconfig, context="staging")


@pytest.mark.parametrize("context", [{}, {"cluster_context": "lab"}])
def test_a_users_own_connection_must_name_one_of_several_contexts(kubeconfig, monkeypatch, context):
    extra = {"kube_config_path": str(kubeconfig), **context}
    connection = json.dumps({"conn_type": "kubernetes", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_EXAMPLE", connection)
    if context:
        assert services.catalogue().located_site("example").name == "example"
    else:
        with pytest.raises(InputError, match="has 2 contexts"):
            services.catalogue().located_site("example")
