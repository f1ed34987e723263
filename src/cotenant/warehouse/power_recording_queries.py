"""Finds the power run that a retraining names, in the views."""

from cotenant.errors import InputError
from cotenant.spec.power_plan import EarlierRun
from cotenant.warehouse.reading import Reader, rows_of
from cotenant.warehouse.subjects import job_in

_RUNS = """
    SELECT job_id::text, site, node, j.device_kind
    FROM results.power_runs JOIN results.node_jobs j USING (job_id)"""


def earlier_power_run(connection: Reader, text: str) -> EarlierRun:
    if found := rows_of(connection, f"{_RUNS} WHERE job_id = %s", job_in(connection, text)):
        return EarlierRun(**found[0])
    latest = rows_of(connection, f"{_RUNS} ORDER BY started_at DESC LIMIT 5")
    listed = ", ".join(f"{row['job_id']} ({row['site']})" for row in latest)
    raise InputError(
        f"retrain_from: no power run {text!r:.80} has samples; "
        + (f"the latest are {listed}" if listed else "none has yet")
    )
