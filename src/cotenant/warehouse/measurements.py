"""Stores what an attempt measures. Each write is one transaction, and safe to repeat."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args
from uuid import UUID, uuid5

import msgspec
from sqlalchemy import Connection, Engine, func, select, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.analysis.evidence import Finding
from cotenant.analysis.figures import PointFigures, point_figures
from cotenant.analysis.pod_output import Sample
from cotenant.analysis.records import TenantLoad
from cotenant.analysis.validity import flag_point
from cotenant.errors import CotenantError
from cotenant.spec.plan import Level, RunPlan
from cotenant.spec.tenants import split_concurrency
from cotenant.warehouse import tables
from cotenant.warehouse.bulk import copy_rows

Stage = Literal["before", "after"]
_EPOCH = datetime.fromtimestamp(0, UTC)


class Measurements:
    def __init__(self, engine: Engine, plan: RunPlan, run_id: UUID, attempt: int) -> None:
        self._engine, self._plan = engine, plan
        self._run_id, self._attempt = run_id, attempt
        self._key = {"run_id": run_id, "attempt": attempt}

    def add_point(
        self, level: Level, loads: Sequence[TenantLoad]
    ) -> tuple[PointFigures, dict[str, str]]:
        """Returns the point's figures and its flags."""
        figures = point_figures(loads)
        flags = flag_point(loads, figures)
        where = {"run_id": self._run_id, "device": self._plan.site.device.name, **level._asdict()}
        point_id = uuid5(self._run_id, f"{self._attempt}/{where['device']}/{level.phase}")
        digest = hashlib.sha256(msgspec.msgpack.encode(list(loads))).hexdigest()
        points, window = tables.points, figures.window
        with self._engine.begin() as connection:
            self._require_current(connection)
            stored = connection.scalar(select(points.c.digest).filter_by(point_id=point_id))
            if stored is None:
                connection.execute(update(points).filter_by(**where).values(superseded=True))
                connection.execute(
                    insert(points).values(
                        **where,
                        **asdict(figures.device),
                        point_id=point_id,
                        attempt=self._attempt,
                        digest=digest,
                        flags=flags,
                        window_start_ns=window.start_ns if window else None,
                        window_end_ns=window.end_ns if window else None,
                        start_spread_ms=figures.start_spread_ms,
                        edge_error_pct=figures.edge_error_pct,
                    )
                )
                self._add_tenant_points(connection, point_id, level, figures)
                self._copy_requests(connection, point_id, loads)
            elif stored != digest:
                raise CotenantError(f"{level.phase} is stored already, with other records")
        return figures, flags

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

    def add_samples(self, samples: Iterable[Sample]) -> None:
        """One of the collector's batches."""
        rows = [self._sample_row(sample) for sample in samples]
        if not rows:
            return
        table = tables.device_samples
        first_key = dict(zip(table.primary_key.columns.keys(), rows[0], strict=False))
        with self._engine.begin() as connection:
            self._require_current(connection)
            if not connection.scalar(select(select(table).filter_by(**first_key).exists())):
                copy_rows(connection, table, rows)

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

    def _require_current(self, connection: Connection) -> None:
        """Also locks the run, so that two deliveries of one result cannot both get in."""
        live = select(tables.runs.c.attempt).filter_by(run_id=self._run_id, status="running")
        if connection.scalar(live.with_for_update(key_share=True)) != self._attempt:
            raise CotenantError(f"Attempt {self._attempt} has ended, and takes no more results")

    def _add_tenant_points(
        self, connection: Connection, point_id: UUID, level: Level, figures: PointFigures
    ) -> None:
        tenants = self._plan.tenants
        shares_of_load = split_concurrency(level.concurrency, len(tenants))
        rows = [
            {
                "point_id": point_id,
                "tenant": tenant.name,
                "share": tenant.share,
                "concurrency": concurrency,
                "granted_cores": tenant.grant.cores,
                "cpu_limit_cores": tenant.grant.cpu_limit_cores,
                "memory_limit_mib": tenant.grant.memory_limit_mib,
                "threads": tenant.grant.threads,
                **asdict(figures.tenants[tenant.name]),
            }
            for tenant, concurrency in zip(tenants, shares_of_load, strict=True)
        ]
        connection.execute(insert(tables.tenant_points), rows)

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

    def _sample_row(self, sample: Sample) -> tuple[object, ...]:
        return (
            self._run_id,
            sample.device,
            sample.tenant or "",
            _EPOCH + timedelta(microseconds=sample.time_ns // 1000),
            self._attempt,
            *(sample.values.get(name) for name in tables.SAMPLE_METRICS),
            sample.missing or None,
        )
