"""Tests deploy/configure.sh and deploy/smoke.sh, with a fake `docker` where one is needed."""

import json
import os
import stat

import pytest
import yaml
from cryptography.fernet import Fernet

from tests.support.compose_project import deployment_tools


def test_shellcheck_finds_nothing(project):
    scripts = sorted(project.folder.glob("deploy/*.sh"))
    assert project.call(deployment_tools() / "shellcheck", *scripts).stdout == ""


def test_secrets_are_private_unprinted_and_new_each_time(project, kubeconfig):
    generated = []
    for _ in range(2):
        project.env_file.unlink(missing_ok=True)
        done = project.configure(kubeconfig, "templates")
        output = done.stdout + done.stderr
        assert str(project.env_file) in output
        assert "context lab" in output
        secrets = list(project.settings().values())[:9]
        assert not [secret for secret in secrets if secret in output]
        generated += secrets
    assert len(set(generated)) == 18
    assert min(map(len, generated)) >= 32
    assert stat.S_IMODE(project.env_file.stat().st_mode) == 0o600
    fernet = Fernet(project.settings()["COTENANT_FERNET_KEY"])
    assert fernet.decrypt(fernet.encrypt(b"text")) == b"text"


def test_configuring_again_keeps_all_but_the_paths(configured, kubeconfig):
    configured.env_file.write_text(configured.env_file.read_text() + "COTENANT_MODES=cpu_shared")
    before = configured.settings()
    configured.configure(kubeconfig, configured.folder / "deploy")
    moved = {"COTENANT_TEMPLATES_FOLDER": f"'{configured.folder}/deploy'"}
    assert configured.settings() == before | moved
    assert len(configured.env_file.read_text().splitlines()) == len(before)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "usage"),
        (["absent", "templates"], "cannot read the kubeconfig absent"),
        (["templates", "templates"], "cannot read the kubeconfig templates"),
        (["docker-compose.yaml", "absent"], "absent does not exist"),
        (["docker-compose.yaml", "it's"], "no quote"),
        (["docker-compose.yaml", "templates"], "has no current context"),
        (["docker-compose.yaml", "templates", 'a", "in_cluster": "1'], "no quote"),
    ],
)
def test_bad_paths_are_refused_and_nothing_is_written(project, arguments, cause):
    (project.folder / "it's").mkdir()
    assert cause in project.configure(*arguments, expect=2).stderr
    assert list(project.folder.glob(".env*")) == []


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("    client-key: /home/me/key.pem", "names other files"),
        ("    exec:", "logs in through a program"),
        ("    server: https://127.0.0.1:6443", "on loopback"),
    ],
)
def test_a_kubeconfig_that_cannot_work_in_a_container_draws_a_warning(
    project, kubeconfig, line, warning
):
    kubeconfig.write_text(f"current-context: lab\n    client-certificate-data: AAAA\n{line}\n")
    message, _ = project.configure(kubeconfig, "templates").stderr.splitlines()
    assert warning in message


def pinned_context(project):
    connection = project.services()["worker-1"]["environment"]["AIRFLOW_CONN_COTENANT_CLUSTER"]
    return json.loads(connection)["extra"]["cluster_context"]


@pytest.mark.parametrize(
    "text",
    [
        "current-context: arn:aws:eks:eu-west-1:123456789012:cluster/gpus\n",
        "current-context: default/api-lab:6443/kube:admin  # OpenShift\r\nkind: Config\r\n",
        "# current-context: old\ncurrent-context: my $HOME lab#2\n",
        'current-context: "123"\n',
        "current-context: 'admin@lab'\n",
        '{"kind":"Config","current-context":"lab","users":[]}',
        '{\n    "current-context": "lab"\n}\n',
    ],
)
def test_the_connection_is_pinned_to_the_current_context(project, kubeconfig, text):
    kubeconfig.write_text(text)
    project.configure(kubeconfig, "templates")
    assert pinned_context(project) == yaml.safe_load(text)["current-context"]


def test_the_context_changes_only_when_it_is_named_or_the_file_is_another(configured, kubeconfig):
    kubeconfig.write_text("current-context: production\n")
    configured.configure(kubeconfig, "templates")
    assert pinned_context(configured) == "lab"
    configured.configure(kubeconfig, "templates", "staging")
    assert pinned_context(configured) == "staging"
    configured.configure(kubeconfig.rename(kubeconfig.with_name("another")), "templates")
    assert pinned_context(configured) == "production"


def docker_that_fails_on(word, folder):
    """Return a PATH whose fake `docker` fails only if `word` is among its arguments."""
    (folder / "docker").write_text(f'#!/bin/sh\ncase " $* " in *" {word} "*) exit 1 ;; esac\n')
    (folder / "docker").chmod(0o700)
    return f"{folder}{os.pathsep}{os.defpath}"


@pytest.mark.parametrize(
    ("word", "failure"),
    [
        ("version", "this needs Docker"),
        ("build", "the image is built"),
        ("up", "every service is healthy"),
        ("dags", "the DAGs are present"),
        ("views", "the analyst can read every view"),
        ("workers", "both workers answer"),
        ("mounts", "worker-1 can use its mounts"),
        ("context", "worker-1 finds its context"),
    ],
)
def test_the_smoke_script_stops_at_the_check_that_fails(configured, tmp_path, word, failure):
    done = configured.call("deploy/smoke.sh", path=docker_that_fails_on(word, tmp_path), expect=1)
    assert done.stderr.startswith(f"FAILED: {failure}")
    assert "Airflow is at" not in done.stdout


def test_the_smoke_script_asks_for_the_configuration_first(project, tmp_path):
    done = project.call("deploy/smoke.sh", path=docker_that_fails_on("up", tmp_path), expect=1)
    assert "deploy/configure.sh" in done.stderr
