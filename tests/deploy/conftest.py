"""Fixtures for the tests of the Docker Compose deployment.

The tests run against a temporary copy of docker-compose.yaml and deploy/, with the real Compose
client. Only test_on_docker.py starts a Docker engine.
"""

import pytest

from tests.support.compose_project import ComposeProject


@pytest.fixture
def project(tmp_path):
    """Return a Compose project that has a kubeconfig and a templates folder, but no .env yet."""
    project = ComposeProject(tmp_path / "a checkout")
    kubeconfig = "current-context: lab\nserver: https://cluster.example:6443\n"
    (project.folder / "my $kube #config").write_text(kubeconfig)
    (project.folder / "templates").mkdir()
    return project


@pytest.fixture
def kubeconfig(project):
    return project.folder / "my $kube #config"


@pytest.fixture
def configured(project, kubeconfig):
    """Return the project after deploy/configure.sh has written its .env."""
    project.configure(kubeconfig.name, "templates")
    return project
