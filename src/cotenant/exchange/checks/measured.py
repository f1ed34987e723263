"""A measured attempt's points, requests and samples, from its plan and its raw files."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import get_args

from cotenant.analysis.energy import PowerSample
from cotenant.analysis.pod_output import parse_phase, parse_samples
from cotenant.analysis.point_values import point_values
from cotenant.analysis.records import TenantLoad
from cotenant.cluster.aiperf_config import WARMUP_PHASE
from cotenant.exchange.bundle.contents import Contents, raw_file, table_file
from cotenant.exchange.checks.faults import check_trials
from cotenant.exchange.checks.findings import Findings
from cotenant.exchange.entries import Row
from cotenant.spec.levels import Level, level_of
from cotenant.spec.plan import RunPlan
from cotenant.warehouse import tables
from cotenant.warehouse.measurements import OBSERVED, Stage
from cotenant.warehouse.request_rows import request_rows
from cotenant.warehouse.runs import describe_run
from cotenant.warehouse.telemetry import ENERGY_MARGIN, energy_values, sample_row, time_of

_IDENTITY = ("run_id", "attempt", "device", "gpu_uuid", "digest", "superseded")
_ENERGY = ("energy_j", "energy_method", "energy_coverage_pct", "power_mean_w", "joules_per_token")
_COUNTERS = ("prefix_cache_hit_tokens", "prefix_cache_query_tokens")


def check_attempt(contents: Contents, attempt: Row, found: Findings) -> None:
    key = {name: attempt[name] for name in ("run_id", "attempt")}
    evidence = contents.rows("evidence", **key)
    is_proven = {row["stage"] for row in evidence} == set(get_args(Stage))
    is_proven &= all(row["verdict"] == "holds" for row in evidence)
    found.compare("attempts", attempt, {"verified": is_proven}, table_file("evidence"))
    if evidence:
        found.skip("evidence", "each verdict was reached on the node; its observation is in `raw`")
    results = ("points", "fault_trials", "device_samples", "requests")
    if any(contents.rows(name, **key) for name in results) or not attempt["failure"]:
        _Attempt(contents, attempt, key, found).check()


class _Attempt:
    def __init__(self, contents: Contents, row: Row, key: Row, found: Findings) -> None:
        self._contents, self._row, self._key, self._found = contents, row, key, found
        self._folder = raw_file(key | {"name": ""})
        stated = json.loads(contents.raw(contents.row("artifacts", **key, name="plan.json")))
        self._plan = RunPlan.parse(stated, "plan.json")
        # The first release stored fewer figures, and had no such param.
        self._may_lack_figures = "slo_ttft_ms" not in stated["params"]

    def check(self) -> None:
        self._check_run()
        samples = self._check_samples()
        phases: dict[str, dict[str, Row]] = {}
        for artifact in self._contents.rows("artifacts", **self._key, kind="records"):
            batch, is_of_a_phase, rest = artifact["name"].partition("/phases/")
            if is_of_a_phase:
                folder = f"{batch}/phases/{rest.partition('/')[0]}"
                phases.setdefault(folder, {})[artifact["name"]] = artifact
        points = {point["point_id"]: point for point in self._contents.rows("points", **self._key)}
        warmups: list[TenantLoad] = []
        for folder, artifacts in phases.items():
            name = folder.rpartition("/")[2]
            own = [point for point in points.values() if _level(point).phase == name]
            if not own and self._row["failure"]:
                continue
            files = {name: self._contents.raw(artifact) for name, artifact in artifacts.items()}
            loads = self._loads(files)
            warmups += loads if name == WARMUP_PHASE else []
            for point in own:
                self._check_point(points.pop(point["point_id"]), loads, samples, folder)
            if level_of(name) and not self._row["failure"]:
                self._require_every_tenant(own, folder)
        for point_id, point in points.items():
            is_ranked = self._row["verified"] and not (point["flags"] or point["superseded"])
            self._lacks("points", f"the records of {point_id}", is_excusable=not is_ranked)
        if not self._row["failure"]:
            self._check_requests(None, warmups, f"{self._folder}*/phases/{WARMUP_PHASE}")
        check_trials(self._contents, self._key, self._plan, self._found)

    def _loads(self, files: dict[str, bytes]) -> list[TenantLoad]:
        plan = self._plan
        return [parse_phase(files, each.name, plan.params.output_tokens) for each in plan.tenants]

    def _check_run(self) -> None:
        plan, run = self._plan, self._contents.row("runs", run_id=self._key["run_id"])
        settings = {name: plan.settings.get(name) for name in run["settings"]}
        planned = describe_run(plan) | {"settings": settings}
        # Not every mode lets a plan choose its GPUs.
        if set(run["device"].split(",")) <= {device.name for device in plan.site.devices}:
            del planned["device"]
        # A search finds out how many it needs.
        del planned["planned_points"]
        self._found.compare("runs", run, planned, f"{self._folder}plan.json")

    def _lacks(self, table: str, what: str, is_excusable: bool = True) -> None:
        """An attempt whose artifact store failed has rows without their files."""
        if self._row["failure"] and is_excusable:
            self._found.skip(f"some {table} of {self._folder}", "it failed, and lacks raw files")
        else:
            self._found.problems.append(f"{table_file(table)}: {self._folder} lacks {what}")

    def _require_every_tenant(self, points: Sequence[Row], folder: str) -> None:
        rows = (self._contents.rows("tenant_points", point_id=each["point_id"]) for each in points)
        counted = sorted(row["tenant"] for own in rows for row in own)
        if counted != sorted(tenant.name for tenant in self._plan.tenants):
            problem = f"it does not count each tenant of {self._folder}{folder} once"
            self._found.problems.append(f"{table_file('points')}: {problem}")

    def _check_point(
        self, point: Row, loads: Sequence[TenantLoad], samples: Sequence[Row], folder: str
    ) -> None:
        source, key = f"{self._folder}{folder}", {"point_id": point["point_id"]}
        stored = self._contents.rows("tenant_points", **key)
        loads = [load for load in loads if any(row["tenant"] == load.tenant for row in stored)]
        seen = {row["tenant"]: row for row in self._contents.rows("tenants", **self._key)}
        sizes = {name: row["kv_cache_tokens"] for name, row in seen.items()}
        values = point_values(loads, _level(point), self._plan, kv_cache_tokens=sizes)
        expected = values.point | key | self._energy(values.point, point["device"], samples)
        apart = [*_IDENTITY, *self._empty_in([point])]
        if self._row["failure"] and any(point[name] != expected.get(name) for name in _ENERGY):
            apart += _ENERGY
            self._found.skip(f"energy of {source}", "it failed before all its samples were in")
        self._found.compare_all("points", [point], [expected], source, apart)
        of_tenants = [
            row | key | {column: seen.get(name, {}).get(column) for column in OBSERVED}
            for name, row in values.tenants.items()
        ]
        apart = [*_COUNTERS, *self._empty_in(stored)]
        self._found.compare_all("tenant_points", stored, of_tenants, source, apart)
        for name in (name for name in (*_COUNTERS, *OBSERVED) for row in stored if row[name]):
            self._found.skip(f"tenant_points.{name}", "it was read from the running tenant")
        self._check_requests(point["point_id"], loads, source)

    def _empty_in(self, rows: Sequence[Row]) -> list[str]:
        empty = [name for row in rows for name, value in row.items() if value is None]
        return empty if self._may_lack_figures else []

    def _check_requests(self, point_id: object, loads: Sequence[TenantLoad], source: str) -> None:
        stored = self._contents.rows("requests", **self._key, point_id=point_id)
        rows = request_rows(self._key["run_id"], self._key["attempt"], None, loads)
        columns = tables.requests.c.keys()
        expected = (dict(zip(columns, row, strict=True)) | {"point_id": point_id} for row in rows)
        self._found.compare_all("requests", stored, expected, source)

    def _check_samples(self) -> list[Row]:
        columns, run_id = tables.device_samples.c.keys(), self._key["run_id"]
        samples = [
            dict(zip(columns, sample_row(run_id, self._key["attempt"], sample), strict=True))
            for artifact in self._contents.rows("artifacts", **self._key, kind="samples")
            for sample in parse_samples(self._contents.raw(artifact), raw_file(artifact))
        ]
        stored = self._contents.rows("device_samples", **self._key)
        if self._row["failure"] and len(stored) > len(samples):
            self._lacks("device_samples", "samples")
        else:
            self._found.compare_all("device_samples", stored, samples, f"{self._folder}samples")
        return stored

    def _energy(self, point: Row, device: str, samples: Sequence[Row]) -> Row:
        if not (self._plan.on_gpu and point["window_start_ns"]):
            return {}
        offset = timedelta(milliseconds=self._row["clock_offset_ms"] or 0)
        start, end = (time_of(point[f"window_{edge}_ns"]) - offset for edge in ("start", "end"))
        readings = [
            PowerSample(row["sampled_at"].timestamp(), row["energy_j"], row["power_w"])
            for row in samples
            if (row["device"], row["tenant"]) == (device, "")
            and start - ENERGY_MARGIN <= row["sampled_at"] <= end + ENERGY_MARGIN
        ]
        return energy_values(readings, start, end, point["tokens_per_s"])


def _level(point: Row) -> Level:
    return Level(point["trial"], point["load"], point["arrival"])
