"""Store what each stage of training hands to the next, which may run on another machine."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import numpy as np
from sqlalchemy import Connection, Engine, delete, select, text, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.power.params import EnergySource, TrainingParams
from cotenant.power.train.extraction import Extracted
from cotenant.power.train.features import Samples
from cotenant.power.train.isolation import Isolated, with_label
from cotenant.power.train.model import IdleProfile
from cotenant.power.train.recording import Machine
from cotenant.warehouse.bulk import copy_rows
from cotenant.warehouse.connection import retry_on_disconnect
from cotenant.warehouse.tables import METER_KEY, power_training_rows, power_trainings

MeterName = tuple[EnergySource, str]
_SET_DYNAMIC_POWER = text("""
    UPDATE store.power_training_rows r SET dynamic_power_w = given.watts
    FROM unnest(CAST(:watts AS float8[])) WITH ORDINALITY given (watts, number)
    WHERE (job_id, energy_source, component, row_number)
        = (:job_id, :energy_source, :component, given.number)""")


@dataclass(frozen=True)
class Training:
    """The training rows of one meter in one job."""

    job_id: UUID
    energy_source: EnergySource
    component: str
    machine: Machine
    samples: Samples
    # None until the isolator has run, or if it failed.
    isolated: Isolated | None

    @property
    def key(self) -> dict[str, Any]:
        """The values that identify the training in the warehouse."""
        return {name: getattr(self, name) for name in METER_KEY}


@retry_on_disconnect
def store_extracted(
    engine: Engine,
    job_id: UUID,
    machine: Machine,
    params: TrainingParams,
    meters: Mapping[MeterName, Extracted | str],
) -> None:
    """Store each meter's extracted rows, or the text that says why it gave none.

    If the rows or params differ from those stored before, the job's earlier training is deleted.
    """
    rows = {
        name: _rows(extracted)
        for name, extracted in meters.items()
        if isinstance(extracted, Extracted)
    }
    choices = params.model_dump(include=set(TrainingParams.model_fields))
    content = json.dumps([machine.model_dump(), choices, list(meters), list(rows.values())])
    shared = {
        "job_id": job_id,
        "digest": hashlib.sha256(content.encode()).hexdigest(),
        "machine": machine.model_dump(),
        "extractor": params.extractor,
    }
    with engine.begin() as connection:
        digests = select(power_trainings.c.digest).filter_by(job_id=job_id)
        if set(connection.scalars(digests)) == {shared["digest"]}:
            return
        connection.execute(delete(power_trainings).filter_by(job_id=job_id))
        for (source, component), extracted in meters.items():
            header = (
                shared
                | {"energy_source": source, "component": component}
                | _extraction_columns(extracted)
            )
            connection.execute(insert(power_trainings).values(header))
            keyed = ((job_id, source, component, *row) for row in rows.get((source, component), []))
            copy_rows(connection, power_training_rows, keyed)


@retry_on_disconnect
def store_isolated(
    engine: Engine, training: Training, isolator: str, result: Isolated | str
) -> None:
    """Store the isolator's dynamic power for a training, or the text that says why it failed."""
    change = update(power_trainings).filter_by(**training.key).values(isolator=isolator)
    with engine.begin() as connection:
        if isinstance(result, str):
            connection.execute(change.values(isolation_failure=result))
            return
        idle = result.idle and result.idle.model_dump()
        connection.execute(
            change.values(isolation_failure=None, isolation_note=result.note, idle=idle)
        )
        connection.execute(
            _SET_DYNAMIC_POWER, training.key | {"watts": result.samples.power_w.tolist()}
        )


def load_trainings(engine: Engine, job_id: UUID) -> list[Training]:
    """Load the training of each of a job's meters that gave rows."""
    query = select(power_trainings).filter_by(job_id=job_id, failure=None).order_by(*METER_KEY)
    with engine.connect() as connection:
        return [_load_training(connection, header) for header in connection.execute(query).all()]


def _extraction_columns(extracted: Extracted | str) -> dict[str, Any]:
    """Return the columns of `power_trainings` that describe one meter's extraction."""
    if isinstance(extracted, str):
        return {"features": [], "third_party": [], "notes": [], "failure": extracted}
    return {
        "features": list(extracted.samples.features),
        "third_party": list(extracted.samples.third_party),
        "notes": extracted.notes,
    }


def _rows(extracted: Extracted) -> list[tuple[Any, ...]]:
    """Return a meter's rows in the column order of `power_training_rows`, without the key."""
    samples = extracted.samples
    plain = (extracted.steps, samples.kinds, samples.workloads, extracted.times_s, samples.power_w)
    return [
        (
            row + 1,
            *(column[row].item() for column in plain),
            {name: values[row].item() for name, values in samples.features.items()},
            {name: values[row].item() for name, values in samples.background.items()},
            None,
        )
        for row in range(len(samples))
    ]


def _load_training(connection: Connection, header: Any) -> Training:
    key = {name: getattr(header, name) for name in METER_KEY}
    query = select(power_training_rows).filter_by(**key).order_by("row_number")
    rows = connection.execute(query).all()
    samples = Samples(
        np.array([row.power_w for row in rows]),
        {name: np.array([row.features[name] for row in rows], float) for name in header.features},
        np.array([row.workload for row in rows]),
        np.array([row.kind for row in rows]),
        {n: np.array([row.background[n] for row in rows], float) for n in rows[0].background},
        tuple(header.third_party),
    )
    isolated = None
    if rows[0].dynamic_power_w is not None:
        left = with_label(samples, header.isolator, np.array([row.dynamic_power_w for row in rows]))
        idle = header.idle and IdleProfile.model_validate(header.idle)
        isolated = Isolated(left, header.isolator, idle, header.isolation_note)
    return Training(**key, machine=Machine(**header.machine), samples=samples, isolated=isolated)
