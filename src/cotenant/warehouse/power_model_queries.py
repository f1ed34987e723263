"""Power models for people, read from the views."""

import re
from uuid import UUID

from cotenant.errors import InputError
from cotenant.spec.power_training import FEATURE_GROUPS, TRAINERS, Output
from cotenant.warehouse.reading import Reader, Row, rows_of
from cotenant.warehouse.subjects import job_in

_METER = "energy_source, component"


def recording_row(connection: Reader, job_id: UUID) -> Row | None:
    query = "SELECT * FROM results.power_runs WHERE job_id = %s"
    return next(iter(rows_of(connection, query, job_id)), None)


def training_rows(connection: Reader, job_id: UUID) -> list[Row]:
    query = f"SELECT * FROM results.power_trainings WHERE job_id = %s ORDER BY {_METER}"
    return rows_of(connection, query, job_id)


def model_rows(connection: Reader, job_id: UUID) -> list[Row]:
    query = f"""
        SELECT * FROM results.power_models WHERE job_id = %s
        ORDER BY {_METER}, output, array_position(%s::text[], feature_group),
            array_position(%s::text[], trainer)"""
    return rows_of(connection, query, job_id, list(FEATURE_GROUPS), list(TRAINERS))


def prediction_rows(connection: Reader, job_id: UUID) -> list[Row]:
    query = f"""
        SELECT * FROM results.power_predictions WHERE job_id = %s
        ORDER BY {_METER}, output, row_number"""
    return rows_of(connection, query, job_id)


def sample_rows(connection: Reader, job_id: UUID) -> list[Row]:
    query = f"""
        SELECT * FROM results.power_training_rows WHERE job_id = %s ORDER BY {_METER}, row_number"""
    return rows_of(connection, query, job_id)


def chosen_models(connection: Reader) -> list[Row]:
    """The latest first."""
    query = f"""
        SELECT * FROM results.power_models WHERE chosen
        ORDER BY max(trained_at) OVER (PARTITION BY job_id) DESC, {_METER}, output"""
    return rows_of(connection, query)


def find_model(connection: Reader, text: str | None, output: Output) -> Row:
    """By its id's first digits, or the `output` that a job chose: by default the latest job."""
    found = _models_named(connection, text, output)
    if len(found) > 1:
        listed = (f"{m['model_id'].hex[:8]} ({m['energy_source']} {m['component']})" for m in found)
        raise InputError(f"that may mean several models; name one of {', '.join(listed):.600}")
    return found[0]


def _models_named(connection: Reader, text: str | None, output: Output) -> list[Row]:
    chosen = [row for row in chosen_models(connection) if row["output"] == output]
    if text is None:
        if not chosen:
            raise InputError(f"no run of power_model has chosen a model of {output} yet")
        return [row for row in chosen if row["job_id"] == chosen[0]["job_id"]]
    if job_id := job_in(connection, text):
        if not (found := [row for row in chosen if row["job_id"] == job_id]):
            raise InputError(f"{job_id.hex[:8]} chose no model of {output}; name one by its id")
        return found
    digits = text.strip().lower().replace("-", "")
    query = """
        SELECT * FROM results.power_models
        WHERE starts_with(replace(model_id::text, '-', ''), %s)"""
    if re.fullmatch(r"[0-9a-f]{4,32}", digits) and (found := rows_of(connection, query, digits)):
        return found
    raise InputError(f"there is no power model or power run {text.strip()!r:.80}")


def model_content(connection: Reader, model: Row) -> bytes:
    query = "SELECT content FROM results.power_model_files WHERE model_id = %s"
    if not (found := rows_of(connection, query, model["model_id"])):
        raise InputError(f"that model could not be trained: {model['reason']}")
    return str(found[0]["content"]).encode()
