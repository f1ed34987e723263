"""Stores what an attempt measures. Each write is one transaction, and safe to repeat."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, get_args
from uuid import UUID, uuid5

import msgspec
from sqlalchemy import Connection, Engine, Select, func, select, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.analysis.engine_metrics import CacheCounters
from cotenant.analysis.evidence import Finding
from cotenant.analysis.figures import PointFigures, point_figures
from cotenant.analysis.pod_output import Sample
from cotenant.analysis.records import TenantLoad
from cotenant.analysis.validity import flag_point, flag_unequal_caches
from cotenant.errors import CotenantError
from cotenant.spec.devices import Device
from cotenant.spec.plan import Level, RunPlan
from cotenant.spec.tenant_plan import Tenant
from cotenant.warehouse import tables
from cotenant.warehouse.bulk import copy_rows
from cotenant.warehouse.connection import through_a_cut
from cotenant.warehouse.runs import require_current
from cotenant.warehouse.telemetry import Telemetry, copy_samples
from cotenant.warehouse.tenants import TenantRows

Stage = Literal["before", "after"]


class Measurements:
    def __init__(self, engine: Engine, plan: RunPlan, run_id: UUID, attempt: int) -> None:
        self._engine, self._plan = engine, plan
        self._run_id, self._attempt = run_id, attempt
        self._key = {"run_id": run_id, "attempt": attempt}
        self.tenants = TenantRows(engine, run_id, attempt)
        self.telemetry = Telemetry(engine, run_id, attempt)

    @through_a_cut
    def add_point(
        self,
        level: Level,
        loads: Sequence[TenantLoad],
        caches: Mapping[str, CacheCounters] | None = None,
    ) -> tuple[PointFigures, dict[str, str]]:
        """Of the tenants of one device. Returns the point's figures and its flags."""
        seen = self.tenants.read()
        device = self._device_of(loads[0].tenant, seen)
        figures = point_figures(loads)
        rows = self._tenant_rows(level, figures, seen, caches or {})
        flags = flag_point(loads, figures) | flag_unequal_caches(
            {row["tenant"]: row["kv_cache_tokens"] for row in rows},
            {each.name: _likeness(each) for each in self._plan.tenants},
        )
        point_id = uuid5(self._run_id, f"{self._attempt}/{device.name}/{level.phase}")
        digest = hashlib.sha256(msgspec.msgpack.encode(list(loads))).hexdigest()
        points, window = tables.points, figures.window
        with self._engine.begin() as connection:
            self._require_current(connection)
            stored = connection.scalar(select(points.c.digest).filter_by(point_id=point_id))
            if stored is None:
                # On every device, since an earlier attempt may have been given other GPUs.
                earlier = update(points).filter_by(run_id=self._run_id, **level._asdict())
                connection.execute(
                    earlier.where(points.c.attempt != self._attempt).values(superseded=True)
                )
                connection.execute(
                    insert(points).values(
                        **self._key,
                        **level._asdict(),
                        **asdict(figures.device),
                        load=level.concurrency,
                        point_id=point_id,
                        device=device.name,
                        gpu_uuid=device.uuid,
                        digest=digest,
                        flags=flags,
                        window_start_ns=window.start_ns if window else None,
                        window_end_ns=window.end_ns if window else None,
                        start_spread_ms=figures.start_spread_ms,
                        edge_error_pct=figures.edge_error_pct,
                    )
                )
                connection.execute(insert(tables.tenant_points).values(point_id=point_id), rows)
                self._copy_requests(connection, point_id, loads)
            elif stored != digest:
                raise CotenantError(f"{level.phase} is stored already, with other records")
        return figures, flags

    def by_device(self, loads: Sequence[TenantLoad]) -> dict[str, list[TenantLoad]]:
        """By where each tenant was seen to be, which not every mode lets a plan decide."""
        seen, groups = self.tenants.read(), defaultdict(list)
        for load in loads:
            groups[self._device_of(load.tenant, seen).name].append(load)
        return dict(groups)

    @through_a_cut
    def add_warmup(self, loads: Sequence[TenantLoad]) -> None:
        first = next((request for load in loads for request in load.requests), None)
        if first is None:
            return
        with self._engine.begin() as connection:
            self._require_current(connection)
            known = select(tables.requests).filter_by(
                run_id=self._run_id, request_id=first.request_id
            )
            if not connection.scalar(select(known.exists())):
                self._copy_requests(connection, None, loads)

    @through_a_cut
    def add_samples(self, samples: Sequence[Sample]) -> None:
        """One of the collector's batches."""
        with self._engine.begin() as connection:
            self._require_current(connection)
            copy_samples(connection, self._run_id, self._attempt, samples)

    @through_a_cut
    def add_evidence(self, stage: Stage, findings: Sequence[Finding]) -> None:
        """The attempt is verified once every check has held at both stages."""
        evidence = tables.evidence
        rows = [
            {"stage": stage, "tenant": each.tenant, "check_name": each.check}
            | each.outcome._asdict()
            | self._key
            for each in findings
        ]
        with self._engine.begin() as connection:
            self._require_current(connection)
            connection.execute(insert(evidence).values(rows).on_conflict_do_nothing())
            stages, all_hold = connection.execute(
                select(
                    func.count(evidence.c.stage.distinct()),
                    func.bool_and(evidence.c.verdict == "holds"),
                )
                .select_from(evidence)
                .filter_by(**self._key)
            ).one()
            verified = stages == len(get_args(Stage)) and all_hold
            connection.execute(
                update(tables.attempts).filter_by(**self._key).values(verified=verified)
            )

    def has_evidence(self, stage: Stage) -> bool:
        return self._has(select(tables.evidence).filter_by(**self._key, stage=stage))

    def has_points(self) -> bool:
        return self._has(select(tables.points).filter_by(**self._key))

    def _has(self, rows: Select[Any]) -> bool:
        with self._engine.connect() as connection:
            return bool(connection.scalar(select(rows.exists())))

    def _require_current(self, connection: Connection) -> None:
        require_current(connection, self._run_id, self._attempt)

    def _device_of(self, tenant: str, seen: Mapping[str, Mapping[str, Any]]) -> Device:
        site = self._plan.site
        name = seen.get(tenant, {}).get("device") if self._plan.on_gpu else site.device.name
        for device in site.devices:
            if device.name == name:
                return device
        raise CotenantError(f"It is not known which GPU {tenant} is on")

    def _tenant_rows(
        self,
        level: Level,
        figures: PointFigures,
        seen: Mapping[str, Mapping[str, Any]],
        caches: Mapping[str, CacheCounters],
    ) -> list[dict[str, Any]]:
        observed = ("gpu_memory_seen_mib", "sms", "kv_cache_tokens")
        return [
            {
                "tenant": tenant.name,
                "share": tenant.share,
                "concurrency": self._plan.concurrency_of(tenant, level),
                "granted_cores": tenant.grant.cores or None,
                "cpu_limit_cores": tenant.grant.cpu_limit_cores,
                "memory_limit_mib": tenant.grant.memory_limit_mib,
                "threads": tenant.grant.threads or None,
                "gpu_memory_mib": tenant.grant.memory_mib,
                "compute_limit_pct": tenant.grant.compute_limit_pct or tenant.grant.thread_pct,
                **self._plan.share_meanings(tenant),
                **{name: seen.get(tenant.name, {}).get(name) for name in observed},
                **caches.get(tenant.name, CacheCounters())._asdict(),
                **asdict(figures.tenants[tenant.name]),
            }
            for tenant in self._plan.tenants
            if tenant.name in figures.tenants
        ]

    def _copy_requests(
        self, connection: Connection, point_id: UUID | None, loads: Sequence[TenantLoad]
    ) -> None:
        rows = (
            (
                self._run_id,
                request.request_id,
                self._attempt,
                point_id,
                load.tenant,
                request.is_warmup,
                request.start_ns,
                request.end_ns,
                request.error_type,
                request.error_message,
                request.ttft_ms,
                request.itl_ms,
                request.latency_ms,
                request.chunk_gaps_ms,
                request.input_tokens,
                request.output_tokens,
                request.cached_tokens,
            )
            for load in loads
            for request in load.requests
        )
        copy_rows(connection, tables.requests, rows)


def _likeness(tenant: Tenant) -> tuple[object, ...]:
    serving = tenant.serving
    return tenant.share, serving and (serving.max_sequences, serving.kv_cache_tokens)
