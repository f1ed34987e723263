import pytest

from tests.support.compose_project import ComposeProject


@pytest.fixture
def project(tmp_path):
    """Not yet configured, with a kubeconfig and a templates folder at hand."""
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
    project.configure(kubeconfig.name, "templates")
    return project
