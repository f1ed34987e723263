"""Keeps each GPU point's split in step with the stored points and power models."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import cache, partial
from typing import Any
from uuid import UUID

import sqlalchemy
from sqlalchemy import ColumnElement, Connection, Engine, delete, insert, or_, select

from cotenant.analysis.energy import Energy
from cotenant.errors import CotenantError
from cotenant.power.attribution import Split, split
from cotenant.power.slices import DEVICE_FEATURES, GpuSample, slices_of
from cotenant.warehouse.locks import Lock
from cotenant.warehouse.power_model_tables import power_trainings
from cotenant.warehouse.power_recording_tables import power_recordings
from cotenant.warehouse.tables import attempts, device_samples, points, runs, tenant_points
from cotenant.warehouse.telemetry import ENERGY_MARGIN, time_of
from cotenant.warehouse.tenant_energy_models import Basis, basis_for
from cotenant.warehouse.tenant_energy_tables import energy_splits

logger = logging.getLogger(__name__)
_PRODUCT = attempts.c.versions["gpu_product"].astext
_SAMPLED = (*DEVICE_FEATURES, "sm_utilization_pct", "energy_j", "power_w", "missing", "details")


def split_energy(engine: Engine, study_or_run: UUID) -> None:
    _split_runs(engine, or_(runs.c.run_id == study_or_run, runs.c.study_id == study_or_run))


def split_after_training(engine: Engine, job_id: UUID) -> None:
    """So that earlier runs on that kind of GPU get the new model's split."""
    trained = select(power_trainings.c.machine["device_name"].astext).filter_by(job_id=job_id)
    _split_runs(engine, _PRODUCT.in_(trained))


def _split_runs(engine: Engine, test: ColumnElement[bool]) -> None:
    # The view explains a point that has no row, so a GPU that was never modelled costs nothing.
    modelled = _PRODUCT.in_(select(power_recordings.c.device_name))
    query = select(runs.c.run_id).join(attempts, attempts.c.run_id == runs.c.run_id)
    with engine.connect() as connection:
        run_ids = connection.scalars(query.where(modelled, test).distinct()).all()
    for run_id in run_ids:
        try:
            with engine.begin() as connection:
                _split_run(connection, run_id)
        except Exception:  # An estimate must fail neither a benchmark nor a training.
            logger.exception("The energy of run %s could not be split", run_id)


def _split_run(connection: Connection, run_id: UUID) -> None:
    Lock.SPLITTING.hold(connection)
    basis = cache(partial(basis_for, connection.engine))
    own = select(points.c.point_id).filter_by(run_id=run_id)
    connection.execute(delete(energy_splits).where(energy_splits.c.point_id.in_(own)))
    measured = (
        select(points, attempts.c.clock_offset_ms, _PRODUCT.label("product"))
        .join(attempts)
        .where(points.c.run_id == run_id, ~points.c.superseded)
        .where(points.c.energy_j.is_not(None), points.c.window_start_ns.is_not(None))
    )
    for point in connection.execute(measured).all():
        row = {"point_id": point.point_id, "energy_j": point.energy_j}
        connection.execute(
            insert(energy_splits).values(row | _split_point(connection, point, basis))
        )


def _split_point(
    connection: Connection, point: sqlalchemy.Row[Any], basis: Callable[..., Basis]
) -> dict[str, Any]:
    offset = timedelta(milliseconds=point.clock_offset_ms or 0)
    start, end = time_of(point.window_start_ns) - offset, time_of(point.window_end_ns) - offset
    rows = connection.execute(
        select(*device_samples.c["sampled_at", "tenant", *_SAMPLED])
        .filter_by(run_id=point.run_id, attempt=point.attempt, device=point.device)
        .where(device_samples.c.sampled_at.between(start - ENERGY_MARGIN, end + ENERGY_MARGIN))
    ).mappings()
    samples = [GpuSample(row["sampled_at"].timestamp(), row["tenant"], dict(row)) for row in rows]
    try:
        found = basis(point.product, _power_limit_w(samples), point.gpu_uuid)
    except CotenantError as error:
        return _columns(Split(point.energy_j, str(error)), [])
    tenants = connection.scalars(
        select(tenant_points.c.tenant).filter_by(point_id=point.point_id).order_by("tenant")
    )
    whole = Energy(*(getattr(point, name) for name in Energy._fields))
    slices = list(slices_of(samples, start.timestamp(), end.timestamp()))
    return _columns(split(whole, slices, tenants.all(), found.model), found.caveats) | found.columns


def _columns(found: Split, caveats: Sequence[str]) -> dict[str, Any]:
    columns = asdict(found)
    every = filter(None, [*caveats, columns.pop("caveat")])
    return columns | {"model_caveat": "; ".join(every) or None}


def _power_limit_w(samples: Sequence[GpuSample]) -> float | None:
    limits = {(each.row["details"] or {}).get("power_limit_w") for each in samples} - {None}
    if len(limits) > 1:
        raise CotenantError("the GPU's power limit changed during the window")
    return next(iter(limits), None)
