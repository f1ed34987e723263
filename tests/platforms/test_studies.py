"""Runs the README's study of four modes through Airflow, for each way to give a pod a GPU.

`tests/readme` runs the study on the default GPU Operator. Here cotenant has only the rights that
`rbac` prints, and one stack serves all the platforms.
"""

import json
import re

import pytest
import yaml

from cotenant.config.site import Site
from cotenant.stack.clusters import grant_access
from tests.gpu.profiles import PLATFORMS
from tests.gpu.stand_in import GpuNode
from tests.support.gpu_stack import TINY, GpuStack
from tests.support.platform_site import create_namespaces, platform_table, prepare_as_the_docs_say

MODES = ["exclusive", "hami", "mps", "mig"]
PLATFORM_NAMES = ["operator-dra", "gke", "operator-nri", "bottlerocket", "openshift", "helm"]


@pytest.fixture(scope="module")
def stack(node, tmp_path_factory):
    stack = GpuStack(tmp_path_factory.mktemp("studies") / "home", node, gpu=None)
    create_namespaces(node)
    stack.write_workload("tiny")
    yield stack
    stack.command("down")


def set_up(stack):
    """Describe the node anew as the site `lab`, and start the stack if it is not yet up."""
    (stack.home / "templates/sites/lab.yaml").unlink(missing_ok=True)
    keys = prepare_as_the_docs_say(stack.core, stack.gpu)
    known = stack.write_test_node_keys(may_change=["plugin", "mig_layout"], **keys)
    options = "--kubeconfig", stack.admin_kubeconfig, "--conf", known, "--save", "lab"
    stack.command("discover", stack.node.name, *options)
    is_up = stack.kubeconfig.exists()
    grant_access(stack.admin_kubeconfig, [stack.catalogue.get(Site, "lab")], stack.kubeconfig)
    if not is_up:
        stack.up("--kubeconfig", stack.kubeconfig)


def modes_that_doctor_advises(stack):
    params = {"modes": MODES, "model": "tiny"}
    done = stack.command("doctor", "--site", "lab", *as_options(params), "--format", "json")
    print(done.stdout)
    rows = {row["check"]: row["detail"] for row in json.loads(done.stdout)}
    modes = yaml.safe_load(re.search(r"--set 'modes=(.*)'", rows["study"])[1])
    refused = {mode for mode in MODES if rows[f"mode {mode}"].startswith("not ready: ")}
    assert refused == set(MODES) - set(modes)
    return modes


def as_options(params):
    return [f"--set={key}={json.dumps(value)}" for key, value in params.items()]


def state_of(stack):
    driver = stack.gpu.driver
    gpus = driver.mig_profile, driver.pending_mig, dict(driver.compute_modes)
    return stack.node_state(), gpus, list(stack.gpu.mps_daemons)


@pytest.mark.long
@pytest.mark.parametrize("name", PLATFORM_NAMES)
def test_the_modes_that_doctor_does_not_refuse_are_ranked_and_the_node_is_as_it_was(
    stack, tmp_path, name
):
    row, page = platform_table()[name], tmp_path / "report.html"
    with GpuNode(stack.node, tmp_path / "stand-in", profile=PLATFORMS[name]) as stack.gpu:
        before = state_of(stack)
        set_up(stack)
        modes = modes_that_doctor_advises(stack)
        assert set(modes) == set(MODES) & (row.ready | row.after_a_change)
        params = TINY | {"modes": modes, "rounds": 1, "slo_ttft_ms": 500, "price_per_hour": 2}
        done = stack.command("run", "compare_modes", *as_options(params), "--wait")
        assert (state_of(stack), stack.leftovers()) == (before, [])

    [study] = re.findall(r"The report: .* report (\w+),", done.stderr)
    where = "WHERE starts_with(study_id::text, %s) ORDER BY 1"
    points = stack.rows(f"SELECT mode, rankable FROM results.points {where}", study)
    assert [(each["mode"], each["rankable"]) for each in points] == [
        (mode, True) for mode in sorted(modes)
    ]
    ranks = stack.rows(f"SELECT arm, standing FROM results.standings {where}", study)
    assert [each["arm"] for each in ranks if each["standing"] != "not_ranked"] == sorted(modes)
    stack.command("report", study, "--out", page)
    assert all(mode in page.read_text() for mode in modes)
