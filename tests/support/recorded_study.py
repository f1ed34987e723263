"""Stores a synthetic study in a warehouse, with the raw files that its tasks would have saved."""

import json
from uuid import uuid4

import msgspec

from cotenant.benchmark.metrics.pod_output import Sample, parse_phase
from cotenant.benchmark.metrics.records import Phase
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.paths import home_dir
from cotenant.study.plan.build import plan_study
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import close_study, open_study
from cotenant.warehouse.artifacts import Artifacts
from tests.support.builders import at, record_line
from tests.support.stored_run import StoredAttempt


def record_study(
    engine,
    catalogue,
    conf,
    log="",
    alter_plan=lambda plan: plan,
    other_cores=0.1,
    record_phase=None,
):
    """Plan the study `conf`, store synthetic results for all its runs, and return its id.

    `alter_plan` may change each plan before it is saved. `other_cores` is the CPU use by
    other work that the samples of a CPU run report. `record_phase` may stand in for
    `_record_phase`, which makes the requests of each level.
    """
    study_id, study = uuid4(), plan_study(catalogue, conf)
    slots = [
        slot.model_dump(include={"position", "round", "arm"})
        | {"dag_id": f"bench_{slot.mode}", "dag_run_id": f"{study_id}-{slot.position}"}
        for slot in study.slots
    ]
    open_study(engine, study_id, f"manual_{study_id}", study.settings, slots, conf=study.conf)
    for slot, row in zip(study.slots, slots, strict=True):
        plan = plan_run(catalogue, slot.mode, slot.conf)
        attempt = StoredAttempt(engine, uuid4(), slot.mode, row["dag_run_id"], made=plan)
        files = Artifacts(engine, home_dir() / "artifacts", attempt.run_id, 1)
        files.add("plan", "plan.json", alter_plan(plan).model_dump_json().encode())
        if plan.trace:
            files.add("plan", plan.trace.file_name, catalogue.trace(plan.trace.name).content)
        files.add("log", "logs/tenant-1.log", log.encode())
        _record_samples(attempt, files, plan, other_cores)
        attempt.prove("before")
        for level in plan.levels:
            loads = (record_phase or _record_phase)(
                attempt, files, plan, level.phase, 8 + slot.position % 3
            )
            attempt.store.add_point(level, loads)
            attempt.store.telemetry.flag_other_work(plan.params.tenants, plan.usable_cores)
        if plan.on_gpu:
            attempt.store.telemetry.fill_in_energy()
        attempt.prove("after")
        attempt.row.close(attempt.number)
    failure = close_study(engine, study_id)
    assert failure is None or other_cores > 0.1
    judge(engine, study_id)
    return study_id


def _record_samples(attempt, files, plan, other_cores):
    readings = [
        {"energy_j": 200.0 * second, "power_w": 200.0, "clock_event_mask": 4.0 * (second % 2)}
        for second in range(13)
    ]
    if not plan.on_gpu:
        readings = [{"utilization_pct": 90.0, "other_cpu_cores": other_cores} for _ in readings]
    device = plan.devices[0].name
    samples = [
        Sample(at(place - 1), device, None, values, {}) for place, values in enumerate(readings)
    ]
    attempt.store.add_samples(samples)
    files.add("samples", "samples/1.jsonl", b"\n".join(map(msgspec.json.encode, samples)))


def _record_phase(attempt, files, plan, phase, requests):
    made = {}
    for tenant in plan.tenants:
        attempt.store.tenants.note(tenant.name, device=plan.devices[0].name, kv_cache_tokens=9000)
        folder = f"load-1/phases/{phase}/{tenant.name}"
        lines = (record_line(str(uuid4()), 9.5 * n / requests, phase, 4) for n in range(requests))
        made[f"{folder}/profile_export.jsonl"] = b"".join(lines)
        account = msgspec.to_builtins(Phase(at(0), at(10), 10, requests))
        made[f"{folder}/phase.json"] = json.dumps(account).encode()
    for name, content in made.items():
        files.add("records", name, content)
    return [parse_phase(made, each.name, plan.params.output_tokens) for each in plan.tenants]
