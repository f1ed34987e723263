"""Fills a warehouse: one made-up study through the code of a real run, and copies of it by SQL."""

import random
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID, uuid4

from sqlalchemy import DateTime, Engine, Table, Uuid

from benchmarks.scratch_warehouse import execute
from cotenant.benchmark.faults.store import FaultRows, TrialResult
from cotenant.benchmark.faults.verdicts import Harm, Neighbour, Proof, Span, judge_trial
from cotenant.benchmark.metrics.pod_output import Sample
from cotenant.config.faults import FaultCase
from cotenant.planning.store.simulations import save_simulation
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import close_study, open_study
from cotenant.warehouse import tables
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.reading import ask
from cotenant.warehouse.tables import fault_neighbours, fault_trials
from tests.support.builders import at, gpu_plan, load, request
from tests.support.made_up_simulations import BURST, PLACE, simulated
from tests.support.made_up_studies import CRASHES
from tests.support.stored_run import StoredAttempt

# Each mode, with the milliseconds of TTFT that every request in flight adds.
_MODES = {"exclusive": 30, "time_slicing": 40, "mps": 25, "hami": 35, "kai": 45}
# This mode's GPU is throttled for heat, so that the audit has a finding.
_TOO_HOT = "kai"
_ROUNDS, _LOADS, _LEVEL_S = 2, [2, 4, 8, 16, 32], 60
RUNS_PER_STUDY = len(_MODES) * _ROUNDS
REQUESTS_PER_RUN = SAMPLES_PER_RUN = 10_000
_RUN_S = len(_LOADS) * (_LEVEL_S + 5)
_GOAL = {"slo_ttft_ms": 900, "slo_percentile": 90, "price_per_hour": 2}
_SMALL = (
    *(tables.studies, tables.study_slots, tables.runs, tables.attempts, tables.tenants),
    *(tables.points, tables.tenant_points, tables.evidence, fault_trials, fault_neighbours),
    *(tables.audit, tables.estimates, tables.comparisons, tables.standings, tables.frontier),
    *(tables.slo_verdicts, tables.recommendations, tables.caveats),
    *(tables.history, tables.judged),
)
_LARGE = {tables.requests: "start_ns", tables.device_samples: "sampled_at"}


def store_first_study(engine: Engine) -> UUID:
    """Store and judge one made-up study, add two simulations, and return the study's id."""
    study_id, draws = uuid4(), random.Random(1)
    arms = [(number, mode) for number in range(1, _ROUNDS + 1) for mode in _MODES]
    slots = [
        {"position": place, "round": number, "arm": mode}
        | {"dag_id": f"bench_{mode}", "dag_run_id": f"made-up-{place}"}
        for place, (number, mode) in enumerate(arms, start=1)
    ]
    open_study(engine, study_id, "made-up", {"modes": [*_MODES], "rounds": _ROUNDS} | _GOAL, slots)
    for slot in slots:
        _store_run(engine, slot["arm"], slot["dag_run_id"], slot["position"] * _RUN_S, draws)
    close_study(engine, study_id)
    with engine.begin() as connection:
        # The runs were stored within seconds, but a report's timeline needs realistic durations.
        connection.exec_driver_sql(
            "UPDATE store.runs r SET (started_at, ended_at) = (SELECT min(sampled_at), "
            "max(sampled_at) FROM store.device_samples s WHERE s.run_id = r.run_id)"
        )
    judge(engine, study_id)
    save_simulation(
        engine, simulated("placement_sweep", PLACE | {"cluster": "examples/cluster.json"})
    )
    save_simulation(engine, simulated("burst_sweep", BURST))
    return study_id


def copy_study(url: str, study_id: UUID, studies: int) -> None:
    """Copy the study until there are `studies`.

    Each copy is dated a day before the last, so the original stays the latest.
    """
    # Unlogged tables fill faster, and are read at the same speed.
    execute(url, *(f"ALTER TABLE {table.fullname} SET UNLOGGED" for table in _LARGE))

    def copy(table: Table) -> None:
        # Copy the rows in the order in which a run stores them.
        order = f"ORDER BY run_id, {_LARGE[table]}" if table in _LARGE else ""
        first = f"CREATE TEMP TABLE first AS SELECT * FROM {table.fullname} {order}"
        execute(url, first, *(_copy_of(table, number) for number in range(1, studies)))

    with ThreadPoolExecutor() as pool:
        large = pool.map(copy, _LARGE)
        for table in _SMALL:
            copy(table)
        list(large)
    judge(engine_at(url), study_id)
    execute(url, "VACUUM ANALYZE")


def counts(url: str) -> str:
    query = "SELECT (SELECT count(*) FROM store.runs), (SELECT count(*) FROM store.requests), "
    [found] = ask(url, query + "(SELECT count(*) FROM store.device_samples)").rows
    return "{:,} runs, {:,} requests and {:,} samples".format(*found)


def _copy_of(table: Table, number: int) -> str:
    values = []
    for column in table.columns:
        name = f'"{column.name}"'
        if isinstance(column.type, Uuid):
            name = f"md5({name}::text || '{number}')::uuid"
        elif isinstance(column.type, DateTime):
            name = f"{name} - interval '{number} days'"
        elif column.name.endswith("_ns"):
            name = f"{name} - {number * 86_400 * 10**9}"
        elif column.name == "dag_run_id":
            name = f"{name} || '-{number}'"
        values.append(name)
    columns = ", ".join(f'"{column.name}"' for column in table.columns)
    return f"INSERT INTO {table.fullname} ({columns}) SELECT {', '.join(values)} FROM first"


def _store_run(
    engine: Engine, mode: str, dag_run_id: str, start_s: float, draws: random.Random
) -> None:
    work = {"model": "smollm2-135m", "engine": "vllm", "concurrency": _LOADS, "trials": 1}
    plan = gpu_plan(mode, **work, **_GOAL)
    attempt = StoredAttempt(engine, uuid4(), mode, dag_run_id, made=plan)
    tenants = [tenant.name for tenant in plan.tenants]
    for tenant in tenants:
        attempt.store.tenants.note(tenant, device="gpu0")
    attempt.store.add_samples(_samples(tenants, start_s, mode == _TOO_HOT, draws))
    attempt.prove("before")
    each = REQUESTS_PER_RUN // len(_LOADS) // len(tenants)
    for place, level in enumerate(plan.levels):
        first_s, wait_ms = start_s + place * (_LEVEL_S + 5), _MODES[mode] * level.load
        loads = []
        for tenant in tenants:
            starts = (first_s + _LEVEL_S * number / each for number in range(each))
            waits = (wait_ms * draws.lognormvariate(0, 0.3) for _ in range(each))
            sent = [request(*own, 20.0, 16) for own in zip(starts, waits, strict=True)]
            loads.append(load(sent, tenant, first_s, _LEVEL_S))
        attempt.store.add_point(level, loads)
    attempt.store.telemetry.fill_in_energy()
    for fault in CRASHES if len(tenants) > 1 else ():
        proof, span = Proof(True, "made up"), Span(*[at(start_s + _RUN_S - 2)] * 3)
        others = [Neighbour(tenants[0], "victim", "gpu0", Harm(mode != "mps"))]
        result = TrialResult(*judge_trial(proof, others), proof, "gpu0", span, None, others)
        FaultRows(engine, attempt.run_id, 1).add(FaultCase("loop", fault, 1), result)
    attempt.prove("after")
    attempt.row.close(attempt.number)


def _samples(
    tenants: list[str], start_s: float, is_hot: bool, draws: random.Random
) -> list[Sample]:
    owners, samples = [None, *tenants], []
    for number in range(SAMPLES_PER_RUN):
        owner, busy = owners[number % len(owners)], draws.uniform(60, 100)
        if owner:
            readings = {"sm_utilization_pct": busy / len(tenants), "gpu_memory_used_mib": 9000}
        else:
            readings = {"utilization_pct": busy, "power_w": 3 * busy, "temperature_c": 60}
            readings |= {"gpu_memory_used_mib": 18000, "clock_event_mask": 64 * is_hot}
        time_ns = at(start_s + _RUN_S * number / SAMPLES_PER_RUN)
        samples.append(Sample(time_ns, "gpu0", owner, readings, {}))
    return samples
