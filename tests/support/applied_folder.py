"""Applies the folder of `plan size --deploy` with the real kubectl, as its README says."""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import yaml

from cotenant.planning.deploy.readme import LOAD_FILE
from cotenant.stack.cache import conda_environment
from tests.node.harness import eventually

OURS = "app.kubernetes.io/part-of=model-fleet"


@cache
def kubectl_program():
    """Return the kubectl on the PATH, or else conda-forge's."""
    return shutil.which("kubectl") or str(
        conda_environment("kubectl", ["kubernetes-client=1.34.3"]) / "bin" / "kubectl"
    )


def kubectl_command(kubeconfig, *arguments):
    options = ["--kubeconfig", kubeconfig, "--cache-dir", Path(kubeconfig).parent / "kubectl-cache"]
    return [kubectl_program(), *map(str, [*options, *arguments])]


def kubectl(kubeconfig, *arguments):
    """Run kubectl, and return what it prints."""
    ended = subprocess.run(kubectl_command(kubeconfig, *arguments), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@contextmanager
def applied(kubeconfig, folder, limit_s=300):
    """Apply a folder, wait for its servers and yield their URLs; then remove them.

    The URLs are by service, in the order of the folder's file for `cotenant measure`. Each is a
    port-forward on loopback, which reaches one replica.
    """
    namespace = yaml.safe_load((folder / "kustomization.yaml").read_text())["namespace"]
    names = [each["name"] for each in json.loads((folder / LOAD_FILE).read_text())]
    ours, limit = ["-n", namespace, "-l", OURS], f"--timeout={limit_s}s"
    try:
        kubectl(kubeconfig, "apply", "-k", folder)
        try:
            kubectl(kubeconfig, "wait", "deployment", *ours, "--for=condition=Available", limit)
        except AssertionError as error:
            nodes = kubectl(kubeconfig, "get", "nodes", "--show-labels")
            raise AssertionError(nodes + kubectl(kubeconfig, "describe", "pods", *ours)) from error
        with ExitStack() as forwards:
            yield {x: forwards.enter_context(_forward(kubeconfig, namespace, x)) for x in names}
    finally:
        kubectl(kubeconfig, "delete", "-k", folder, "--ignore-not-found", "--cascade=foreground")


@contextmanager
def _forward(kubeconfig, namespace, name):
    command = kubectl_command(
        kubeconfig, "-n", namespace, "port-forward", f"service/{name}", ":8000"
    )
    # It prints a line for each connection, which would fill a pipe.
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):

        def address():
            printed = Path(log.name).read_text()
            assert process.poll() is None, printed
            return re.search(r"127\.0\.0\.1:\d+", printed)

        try:
            yield f"http://{eventually(address, f'kubectl forwards to {name}')[0]}"
        finally:
            process.terminate()
