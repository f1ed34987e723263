"""The content of a report of power models: named tables of plain rows, stored or not.

The report of power models as HTML.

Power models, for the terminal.

What a reader must know before trusting a power model.

The report of models that were trained on a user's table.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from cotenant.common.validation import match_name
from cotenant.power.logs.fitting import Tested, try_on
from cotenant.power.report.charts import MOST_MARKS, agreement_chart, steps_chart
from cotenant.power.train.features import Samples
from cotenant.power.train.outcome import (
    Candidate,
    Outcome,
    error_columns,
    model_record,
    prediction_records,
)
from cotenant.reporting.formats import (
    Format,
    grouped,
    print_json,
    print_note,
    print_rows,
    print_table,
)
from cotenant.reporting.pages import render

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


if TYPE_CHECKING:
    from cotenant.warehouse.reading import Reader

TABLES = ("models", "meters", "workloads", "predictions", "training_rows")
MODELLED = ("energy_source", "component", "output")


@dataclass(frozen=True)
class PowerReport:
    # As in results.node_jobs. That of a table has no `job_id`.
    subject: Row
    models: list[Row]
    # Each says whether it is of a `held_out` or a `test` row.
    predictions: list[Row]
    recording: Row | None = None
    meters: list[Row] = field(default_factory=list)
    training_rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, connection: "Reader", job: Row) -> "PowerReport":
        from cotenant.power.store import models as queries

        job_id = job["job_id"]
        return cls(
            {name: value for name, value in job.items() if name not in ("id", "dag_ids")},
            queries.model_rows(connection, job_id),
            [row | {"on": "held_out"} for row in queries.prediction_rows(connection, job_id)],
            queries.recording_row(connection, job_id),
            queries.training_rows(connection, job_id),
            queries.sample_rows(connection, job_id),
        )

    @property
    def chosen(self) -> list[Row]:
        return [row for row in self.models if row["chosen"]]

    @cached_property
    def caveats(self) -> list[str]:
        return [*caveats(self.subject, self.recording, self.meters, self.models), *self.notes]

    @cached_property
    def workloads(self) -> list[Row]:
        """The chosen models' errors, the worst workload first."""
        summed = [
            {name: rows[0][name] for name in (*MODELLED, "on", "workload", "cluster")}
            | {
                "rows": len(rows),
                "measured_w": fmean(row["measured_w"] for row in rows),
                "predicted_w": fmean(row["predicted_w"] for row in rows),
                "mae_w": fmean(abs(row["predicted_w"] - row["measured_w"]) for row in rows),
            }
            for rows in grouped(self.predictions, *MODELLED, "on", "workload").values()
        ]
        return sorted(summed, key=lambda row: -row["mae_w"])

    def table(self, name: str) -> list[Row]:
        rows: list[Row] = getattr(self, match_name("table", name, TABLES))
        labels = {name: self.subject[name] for name in ("origin", "device_kind")}
        return [row | labels for row in rows]

    def as_data(self) -> dict[str, Any]:
        """Without the two tables that have a row for each second."""
        tables = {name: self.table(name) for name in ("models", "meters", "workloads")}
        return {
            "subject": self.subject,
            "recording": self.recording,
            "caveats": self.caveats,
        } | tables

    def page(self, base: str | None = None) -> str:

        return power_page(self, base)

    def print(self, form: Format) -> None:

        print_power_run(self, form)


_HELD_OUT = ("held_out_mae_w", "held_out_mape_pct")
CHOSEN_COLUMNS = (*MODELLED, "trainer", "feature_group", "gate", *_HELD_OUT)


def print_power_run(report: PowerReport, form: Format) -> None:
    """A table has the chosen models; CSV and JSON have every candidate."""
    if form is not Format.TABLE:
        _print_all(report, form)
        return
    if report.chosen:
        _print_columns(report.chosen, CHOSEN_COLUMNS)
    gates = [row["gate"] for row in report.models]
    counts = (
        f"Of {len(gates)} candidates, {gates.count('passed')} passed the gate and "
        f"{gates.count(None)} could not be trained."
    )
    for note in (counts if gates else "No model has been trained.", *report.caveats):
        print_note(note, sys.stdout)


def print_fit(report: PowerReport, summary: Row, form: Format) -> None:
    if form is Format.JSON:
        print_json(summary)
        return
    if form is Format.CSV:
        _print_all(report, form)
        return
    tested = ("test_mae_w", "test_mape_pct") if summary["test_rows"] else ()
    ranked = sorted(report.models, key=rank)
    _print_columns(ranked, ("trainer", "gate", *_HELD_OUT, *tested))
    if summary["best"]:
        features = ", ".join(summary["features"])
        print_note(
            f"Best: {summary['best']}, for {summary['output']} from {features}.", sys.stdout, ""
        )
    reasons = [
        f"{row['trainer']}: {row['reason']}." for row in ranked if row["gate"] in ("failed", None)
    ]
    for note in (*reasons, *report.caveats):
        print_note(note, sys.stdout)


def rank(model: Row) -> tuple[bool, bool, bool, float]:
    """The chosen one first, and those that could not be trained last."""
    error_w = model["held_out_mae_w"] or model["training_mae_w"] or 0
    return not model["chosen"], model["gate"] is None, model["gate"] == "failed", error_w


def _print_all(report: PowerReport, form: Format) -> None:
    rows = report.table("models")
    print_rows(list(rows[0]) if rows else [], [list(row.values()) for row in rows], form)


def _print_columns(rows: Sequence[Row], columns: Sequence[str]) -> None:
    print_table(columns, [[row[name] for name in columns] for row in rows], decimals=2)
    print()


@dataclass(frozen=True)
class TableFit:
    outcome: Outcome
    test: Samples | None
    settings: Row
    notes: Sequence[str]

    @cached_property
    def report(self) -> PowerReport:
        subject = dict.fromkeys(("job_id", "device_kind", "failure"))
        subject |= {"origin": "imported", "status": "succeeded", "settings": self.settings}
        models = list(map(self._model, self.outcome.candidates))
        of_model = {name: models[0][name] for name in MODELLED}
        held_out = [row | {"on": "held_out"} for row in prediction_records(self.outcome)]
        predictions = [of_model | row for row in (*held_out, *self._test_predictions())]
        return PowerReport(subject, models, predictions, notes=[*self._test_notes(), *self.notes])

    def summary(self) -> dict[str, Any]:
        best = next(iter(self.report.chosen), {})
        return {
            "best": best.get("trainer"),
            "output": self.outcome.subject.output,
            "gate": best.get("gate"),
            "held_out_mape": best.get("held_out_mape_pct"),
            "held_out_mae_w": best.get("held_out_mae_w"),
            "test_mape": best.get("test_mape_pct"),
            "test_mae_w": best.get("test_mae_w"),
            "origin": self.report.subject["origin"],
            "features": list(self.outcome.samples.features),
            "train_rows": len(self.outcome.samples),
            "test_rows": None if self.test is None else len(self.test),
            "caveats": self.report.caveats,
            "models": self.report.table("models"),
        }

    @cached_property
    def _tested(self) -> dict[Candidate | None, Tested]:
        if self.test is None:
            return {}
        return {
            each: try_on(each.model, self.test) for each in self.outcome.candidates if each.model
        }

    def _model(self, candidate: Candidate) -> Row:
        tested = self._tested.get(candidate)
        return model_record(self.outcome, candidate) | error_columns(
            "test", tested.errors if tested else None
        )

    def _test_predictions(self) -> list[Row]:
        if not (tested := self._tested.get(self.outcome.chosen)) or not tested.errors:
            return []
        columns = (tested.samples.workloads, tested.samples.power_w, tested.predicted_w)
        return [
            {"row_number": number, "workload": workload, "cluster": None}
            | {"measured_w": measured_w, "predicted_w": predicted_w, "on": "test"}
            for number, (workload, measured_w, predicted_w) in enumerate(
                zip(*(column.tolist() for column in columns), strict=True), start=1
            )
        ]

    def _test_notes(self) -> list[str]:
        if (tested := self._tested.get(self.outcome.chosen)) is None:
            return []
        notes = ["The test file played no part in the choice."]
        if tested.outside_pct:
            notes.append(f"{tested.outside_pct:.3g}% of its rows lie outside the trained ranges.")
        return [" ".join(notes)]


_TITLES = {"held_out": "Held-out workloads", "test": "The test file"}


def power_page(report: PowerReport, base: str | None) -> str:
    subject = report.subject
    return render(
        "power/report.html",
        report=report,
        subject=subject,
        base=base,
        refresh=base is not None and subject["status"] == "running",
        sections=[_section(report, rows) for rows in grouped(report.models, *MODELLED).values()],
        timelines=[
            _timeline(report, rows)
            for rows in grouped(report.training_rows, *MODELLED[:2]).values()
        ],
        tables=TABLES,
        most_marks=MOST_MARKS,
    )


def _section(report: PowerReport, candidates: Sequence[Any]) -> dict[str, Any]:
    name = name_of(candidates[0])
    return {
        "name": name,
        "chosen": next((row for row in candidates if row["chosen"]), None),
        "candidates": sorted(candidates, key=rank),
        "is_tested": any(row.get("test_mae_w") is not None for row in candidates),
        "charts": [
            agreement_chart(points, f"{_TITLES[on]}: {name} ({_label(report)})")
            for (on,), points in grouped(_named(report.predictions, name), "on").items()
        ],
        "workloads": _named(report.workloads, name),
    }


def _timeline(report: PowerReport, samples: Sequence[Any]) -> Markup:
    meter = name_of(samples[0])
    whole = _named(report.predictions, f"{meter} AbsPower")
    predicted_w = {row["row_number"]: row["predicted_w"] for row in whole}
    return steps_chart(samples, predicted_w, f"{meter} ({_label(report)})")


def _named(rows: Iterable[Row], name: str) -> list[Row]:
    return [row for row in rows if name_of(row) == name]


def _label(report: PowerReport) -> str:
    """A chart says on its face what it shows, as it may be cut out."""
    return "CPU" if report.subject["device_kind"] == "cpu" else str(report.subject["origin"])
