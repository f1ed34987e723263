"""The pods of batch jobs, and the counting of their steps."""

from datetime import UTC, datetime
from uuid import UUID

import pytest
from job_runner import Progress
from job_steps import StepCounter

from cotenant.benchmark.deploy.manifests import tenant_pod, tokenizers
from cotenant.benchmark.faults.pods import loop_pod
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import InputError
from cotenant.config.templates import Workload
from cotenant.kube.pod_status import fatal_problem
from cotenant.kube.pods import AttemptId

ATTEMPT = AttemptId(UUID(int=0), 1)


def test_a_job_gets_the_modes_launcher_and_limits_and_needs_no_tokenizer(catalogue):
    given = {"site": "example", "services": ["smollm2-135m", "tiny-training"]}
    plan = plan_run(catalogue, "cpu_quota", given)
    job = plan.tenants[1]
    [container] = tenant_pod(plan, ATTEMPT, job)["spec"]["containers"]
    runner = ["python3", "/opt/cotenant/job_runner.py", "8711", ""]
    assert job.launcher[0] == "taskset"
    assert container["command"] == [*job.launcher, *runner, *plan.workloads[1].command]
    assert container["resources"]["limits"]["memory"] == f"{job.grant.memory_limit_mib}Mi"
    assert job.env == {"COTENANT_DEVICE": "cpu", "OMP_NUM_THREADS": str(job.grant.threads)}
    assert tokenizers(plan) == [plan.files.tokenizer]
    for pod in (tenant_pod(plan, ATTEMPT, job), loop_pod(plan, ATTEMPT, job, None)):
        assert [each["name"] for each in pod["spec"]["volumes"]].count("programs") == 1
    assert RunPlan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize("mode", ["hami", "mps", "mig"])
def test_a_job_on_a_gpu_is_verified_like_a_server(catalogue, mode):
    given = {"site": "example-gpu", "services": ["qwen3-4b", "tiny-training"], "share": "0.5,0.5"}
    plan = plan_run(catalogue, mode, given)
    server, job = plan.tenants
    assert (job.evidence, job.container) == (server.evidence, server.container)
    [container] = tenant_pod(plan, ATTEMPT, job)["spec"]["containers"]
    assert container["command"][1:3] == ["/opt/cotenant/gpu_probe.py", "start"]
    assert job.env == {"COTENANT_DEVICE": "cuda"}
    assert "HF_TOKEN" not in str(container)


@pytest.mark.parametrize(
    ("keys", "cause"), [({}, "command"), ({"command": ["a"], "progress": "("}, "progress")]
)
def test_a_job_that_cannot_be_run_or_followed_is_refused(keys, cause):
    with pytest.raises(InputError, match=f"job: {cause}"):
        Workload.parse({"name": "a", "description": "", "kind": "batch", **keys}, "job")


def test_a_failed_init_container_is_the_pods_problem():
    starter = {"name": "fetch", "state": {"terminated": {"exitCode": 3}}}
    pod = {"metadata": {}, "status": {"phase": "Failed", "initContainerStatuses": [starter]}}
    assert "fetch failed: it exited with code 3" in fatal_problem(pod, datetime.now(UTC))


def lines(form, *values):
    return [form.replace("N", str(value)) for value in values]


def bar(title, total, *values, unit="it"):
    return lines(f"{title} 10%|##  | N/{total} [00:01<00:09, 9.5{unit}/s]", *values)


def counted(printed, pattern=""):
    counter = StepCounter(pattern)
    for line in printed:
        counter.read(line, is_whole=False)
        counter.read(line)
    return counter.steps


@pytest.mark.parametrize(
    "form",
    [
        *("step N", "step=N loss=0.5", "iter N: loss 2", "{'step': N}", '{"global_step": N}'),
        *("2026-01-02 10:00:01 | Epoch [1/5], Step [N/500], Loss: 1", " iteration     N/   500 |"),
        *("N/500 [==>...] - ETA: 3s", "Epoch 3:  2%|# | N/500 [00:01<00:09, 9.1it/s, step=1]"),
        *("Nit [00:01, 9.1it/s]", "{'val_loss': 0.5, 'step': N}"),
    ],
)
def test_the_usual_forms_are_counted(form):
    assert counted(lines(form, 10, 11, 120)) == 120


@pytest.mark.parametrize(
    "printed",
    [
        *(lines(f, 1, 2, 3) for f in ("max_step=N", "N ms/step N", "time per step: N", "step N.5")),
        *(lines(f, 1, 2, 3) for f in ("eval step N", "step N val_loss 2", "Saving at step N")),
        ["log step: 10", "warmup step: 100", "log step: 10"],
        bar("Loading checkpoint shards:", 4, 0, 2, 4),
        bar("Fetching 4 files:", 4, 0, 2, 4),
        bar("Validation DataLoader 0:", 4, 0, 2, 4),
        bar("Generating train split:", 900, 0, 500, unit=" examples"),
        bar("", 900, 0, 500, unit="kB"),
    ],
)
def test_other_numbers_are_not_steps(printed):
    assert counted(printed) is None


@pytest.mark.parametrize(
    ("printed", "steps"),
    [
        (lines("step N", 1, 2, 3, 1, 2, 3, 1), 7),
        (lines("step N", 0, 1, 2, 0, 1, 2, 0), 6),
        (lines("step N/250", 100, 200, 100), 350),
        (bar("Epoch 1:", 50, 0, 24, 48) + bar("Epoch 2:", 50, 0, 10), 60),
        # The first epoch was cut short.
        (bar("Epoch 1:", 500, 0, 5, 10) + bar("Epoch 2:", 500, 0, 5), 15),
        # An evaluation's bar without a title, as the Trainer of transformers draws it.
        (bar("", 500, 0, 100) + bar("", 30, 0, 10, 20, 30) + bar("", 500, 101), 101),
        (bar("", 50, 0, 50) + bar("", 30, 0, 10, 20, 30) + bar("", 50, 0, 5), 55),
        (bar("", 500, 0, 10) + lines("step N", 1, 2, 3, 4, 5) + bar("", 500, 20), 20),
        (lines("step N", 500, 503, 500, 504), 504),
        # The first bar was that of preparing the data, and the count goes on from it.
        (bar("", 9, 0, 9) + lines("step N", 1, 2, 3, 4, 14), 22),
        (bar("Epoch 1:", 50, 0, 50) + bar("Epoch 2:", 49, 0, 10, 20, 30, 40), 90),
        # Nested bars, both of which are drawn again after a message.
        (bar("Epoch 1:", 90, 0, 40) + bar("Epoch:", 5, 1) + bar("Epoch 1:", 90, 40, 41), 41),
    ],
)
def test_one_counter_is_followed_and_its_restarts_add_up(printed, steps):
    assert counted(printed) == steps


def test_a_workloads_own_pattern_finds_a_counter_or_counts_lines():
    printed = ["step 7", "step 8", *lines("eval N of 20 done", 10, 15, 5)]
    assert counted(printed, r"eval (\d+) of (\d+) done") == 25
    assert counted(printed, "done") == 3


def test_reports_cover_an_hour_in_bounded_memory_and_start_at_the_asked_time():
    progress = Progress()
    for step in range(1, 240_001):
        progress.add(step * 25_000_000, step)
    reports = progress.since(0)
    assert len(reports) == 100_000
    assert reports[-1] == (6000 * 10**9, 240_000)
    assert reports[-1][0] - reports[0][0] > 3600 * 10**9
    assert progress.since(reports[-2][0]) == progress.since(reports[-2][0] + 1) == reports[-2:]
