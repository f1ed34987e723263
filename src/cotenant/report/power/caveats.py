"""What a reader must know before trusting a power model."""

from collections.abc import Iterator, Sequence
from typing import Any

from cotenant.report.grouping import grouped

Row = dict[str, Any]
_FEW_WORKLOADS = 10


def name_of(row: Row) -> str:
    """Such as `nvml gpu AbsPower`. A table has no meter."""
    return " ".join(filter(None, map(row.get, ("energy_source", "component", "output"))))


def caveats(
    subject: Row, recording: Row | None, meters: Sequence[Row], models: Sequence[Row]
) -> Iterator[str]:
    for rows in grouped(models, "energy_source", "component", "output").values():
        if problem := _why_none_is_fit(rows):
            yield f"{name_of(rows[0])}: {problem}"
    if subject["origin"] == "imported":
        yield "These figures are imported: they rest on a table, which cotenant did not measure."
    if subject["device_kind"] == "cpu" and models:
        yield "These are models of a CPU node. They say nothing about a GPU."
    if recording:
        yield from _of_the_recording(recording)
    for meter in meters:
        yield from _of_a_meter(meter)
    if counts := [row["workloads"] for row in models if row["chosen"]]:
        if min(counts) < _FEW_WORKLOADS:
            yield f"The errors rest on only {min(counts)} workloads, so are rough."
        yield (
            "A model's watts are estimates, for this type of device and loads like these. The "
            "held-out error that chose a model flatters it a little."
        )


def _why_none_is_fit(candidates: Sequence[Row]) -> str | None:
    gates = [row["gate"] for row in candidates]
    if "passed" in gates:
        return None
    if "not_gated" in gates:
        return (
            f"no model is chosen or gated, since {candidates[gates.index('not_gated')]['reason']}."
        )
    if chosen := next((row for row in candidates if row["chosen"]), None):
        return f"no model passed the gate. The best is {chosen['trainer']}, and {chosen['reason']}."
    return "no model is chosen, since each one failed to train or extrapolates wildly."


def _of_the_recording(recording: Row) -> Iterator[str]:
    if not recording["complete"]:
        yield "The recording is incomplete."
    for flag, reason in recording["flags"].items():
        yield f"The recording is flagged {flag}: {reason.rstrip('.')}."
    if recording["recorded_by"] != recording["job_id"]:
        yield f"This is a retraining, on the samples of the run {recording['recorded_by']}."


def _of_a_meter(meter: Row) -> Iterator[str]:
    if meter["failure"]:
        yield f"{name_of(meter)} has no model: {meter['failure']}."
    if meter["isolation_failure"]:
        yield f"{name_of(meter)} has no DynPower model: {meter['isolation_failure']}."
    yield from (f"{name_of(meter)}: {note}" for note in meter["notes"])
