"""Stores a GPU run of any size in a warehouse, with its raw files. All values are made up."""

from collections.abc import Iterator
from itertools import islice
from uuid import UUID, uuid4

import msgspec

from benchmarks.made_up_exports import GAP_NS, START_NS, TOKENS, record_lines
from cotenant.benchmark.evidence.checks import Finding, Outcome
from cotenant.benchmark.metrics.pod_output import RECORDS_FILE, Sample, parse_phase
from cotenant.benchmark.metrics.records import Phase
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.store.measurements import Measurements
from cotenant.benchmark.store.runs import RunRow
from cotenant.common.paths import home_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.levels import Level
from cotenant.warehouse.artifacts import Artifacts
from cotenant.warehouse.connection import engine_at

_CONF = {"site": "example-gpu", "concurrency": [64], "output_tokens": TOKENS, "trials": 1}
_LOG_LINE = b'INFO:     10.0.0.7:41234 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
_GENERATORS_DELAYS = ("read_lag_ms", "ttft_error_ms", "run_queue_wait_ms")
_SAMPLES_A_FILE = 100_000


def store_run(url: str, requests: int, points: int, samples: int) -> UUID:
    """Store one tenant's requests, spread evenly over the points, and a log line for each."""
    engine, run_id = engine_at(url), uuid4()
    plan, row = plan_run(Catalogue(), "exclusive", _CONF), RunRow(engine, run_id)
    attempt = row.open_attempt(plan, "bench_exclusive", f"made-up-{run_id}", {})
    store = Measurements(engine, plan, run_id, attempt)
    files = Artifacts(engine, home_dir() / "artifacts", run_id, attempt)
    tenant, device = plan.tenants[0].name, plan.devices[0].name
    store.tenants.note(tenant, device=device)
    files.add("plan", "plan.json", plan.model_dump_json().encode())
    files.add("log", f"logs/{tenant}.log", _LOG_LINE * requests)
    readings = _samples(device, samples, requests * GAP_NS)
    while batch := list(islice(readings, _SAMPLES_A_FILE)):
        store.add_samples(batch)
        content = b"\n".join(map(msgspec.json.encode, batch))
        files.add("samples", f"samples/{batch[0].time_ns}.jsonl", content)

    lines, each = record_lines(run_id.int), requests // points
    for number in range(points):
        level, length_ns = Level(number + 1, 64), each * GAP_NS
        start_ns = START_NS + number * length_ns
        folder = f"load-1/phases/{level.phase}/{tenant}"
        phase = Phase(start_ns, start_ns + length_ns + 10**9, length_ns / 1e9, each)
        # The generator's delays are added as plain data, in the form that the load agent writes.
        delays = dict.fromkeys(_GENERATORS_DELAYS, [0.125] * each)
        account = msgspec.to_builtins(phase) | {"generator": delays}
        phase_files = {
            f"{folder}/{RECORDS_FILE}": b"".join(map(str.encode, islice(lines, each))),
            f"{folder}/phase.json": msgspec.json.encode(account),
        }
        for name, content in phase_files.items():
            files.add("records", name, content)
        store.add_point(level, [parse_phase(phase_files, tenant, TOKENS)])
    store.telemetry.fill_in_energy()
    for stage in ("before", "after"):
        store.add_evidence(stage, [Finding(tenant, "made up", Outcome("holds", "", "", ""))])
    row.close(attempt)
    return run_id


def _samples(device: str, count: int, length_ns: int) -> Iterator[Sample]:
    """Yield device samples: one a second of the measured GPU, and the rest of other GPUs."""
    seconds = max(1, min(count, length_ns // 10**9))
    for number in range(count):
        neighbour, second = divmod(number, seconds)
        values = {"energy_j": 200.0 * second, "power_w": 200.0, "clock_event_mask": 0.0}
        name = f"neighbour-{neighbour}" if neighbour else device
        yield Sample(START_NS + second * 10**9, name, None, values, {})
