"""The report of power models that `power fit` has trained on a user's table."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from cotenant.power.logs.fitting import Evaluation, evaluate_model
from cotenant.power.report.report import (
    HELD_OUT_COLUMNS,
    MODELLED,
    ModelRow,
    PowerReport,
    PowerSubject,
    PredictionRow,
    model_order,
)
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
    cells_of,
    print_json,
    print_note,
    print_table,
)
from cotenant.reporting.report import Caveat


@dataclass(frozen=True)
class TableFit:
    """The models fitted to a table, and their errors on a test table if one was given."""

    outcome: Outcome
    test: Samples | None
    settings: dict[str, Any]
    # Remarks from reading the tables.
    notes: Sequence[str]

    @cached_property
    def report(self) -> PowerReport:
        """The fitted models as a `PowerReport`, marked as imported, not measured."""
        subject: dict[str, Any] = dict.fromkeys(("job_id", "device_kind", "failure"))
        subject |= {"origin": "imported", "status": "succeeded", "settings": self.settings}
        models = list(map(self._model, self.outcome.candidates))
        of_model = {name: models[0].get(name) for name in MODELLED}
        held_out = [row | {"on": "held_out"} for row in prediction_records(self.outcome)]
        predictions = [of_model | row for row in (*held_out, *self._test_predictions())]
        return PowerReport(
            cast(PowerSubject, subject),
            models,
            cast(list[PredictionRow], predictions),
            input_caveats=[*self._test_caveats(), *(Caveat("note", note) for note in self.notes)],
        )

    def print(self, form: Format) -> None:
        """Print every candidate model, in a table with the best first. JSON gives `summary()`."""
        summary = self.summary()
        if form is Format.JSON:
            print_json(summary)
            return
        if form is Format.CSV:
            self.report.print(form)
            return
        tested = ("test_mae_w", "test_mape_pct") if summary["test_rows"] else ()
        columns = ("trainer", "gate", *HELD_OUT_COLUMNS, *tested)
        ranked = sorted(self.report.models, key=model_order)
        print_table(columns, cells_of(ranked, columns), decimals=2)
        print()
        if best := summary["best"]:
            features = ", ".join(summary["features"])
            print_note(f"Best: {best}, for {summary['output']} from {features}.", sys.stdout, "")
        for row in ranked:
            if row["gate"] in ("failed", None):
                print_note(f"{row['trainer']}: {row['reason']}.", sys.stdout)
        for caveat in self.report.caveats:
            print_note(caveat.text, sys.stdout)

    def summary(self) -> dict[str, Any]:
        """Return the JSON of `power fit`: the best model's errors, and every candidate."""
        best: dict[str, Any] = dict(next(iter(self.report.chosen), {}))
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
            "caveats": [caveat.text for caveat in self.report.caveats],
            "models": self.report.table("models"),
        }

    @cached_property
    def _tested(self) -> dict[Candidate | None, Evaluation]:
        """Return each trained power model's predictions and errors on the user's test table."""
        if self.test is None:
            return {}
        return {
            each: evaluate_model(each.model, self.test)
            for each in self.outcome.candidates
            if each.model
        }

    def _model(self, candidate: Candidate) -> ModelRow:
        tested = self._tested.get(candidate)
        test_errors = error_columns("test", tested.errors if tested else None)
        return cast(ModelRow, model_record(self.outcome, candidate) | test_errors)

    def _test_predictions(self) -> list[dict[str, Any]]:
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

    def _test_caveats(self) -> list[Caveat]:
        if (tested := self._tested.get(self.outcome.chosen)) is None:
            return []
        notes = ["The test file played no part in the choice."]
        if tested.outside_pct:
            notes.append(f"{tested.outside_pct:.3g}% of its rows lie outside the trained ranges.")
        return [Caveat("test_file", " ".join(notes))]
