"""Trains and tests power models on a user's tables, and estimates the watts of a table's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotenant.common.errors import CotenantError, InputError
from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from cotenant.power.params import Gate, Isolator, Trainer
from cotenant.power.train.features import Floats, Samples
from cotenant.power.train.isolation import idle_profile, isolate, subtract_idle
from cotenant.power.train.model import Errors, PowerModel
from cotenant.power.train.outcome import ModelTarget, Outcome
from cotenant.power.train.training import train


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions and errors on a table that it was not trained on."""

    samples: Samples
    predicted_w: Floats
    # None if a prediction overflowed.
    errors: Errors | None
    # The percentage of rows that lie outside the model's trained ranges.
    outside_pct: float


def fit_table(
    samples: Samples, isolator: Isolator | None, trainers: Sequence[Trainer], gate: Gate
) -> Outcome:
    """Train power models on all the features of a user's table, and choose the best.

    They predict absolute power (AbsPower) or, with an `isolator`, power above idle (DynPower).
    """
    if isolator is None:
        subject = ModelTarget("AbsPower", "imported", idle=idle_profile(samples))
    else:
        absolute = (
            fit_table(samples, None, trainers, gate).candidates if isolator == "trainer" else []
        )
        try:
            isolated = isolate(samples, isolator, [each.model for each in absolute if each.model])
        except CotenantError as error:
            raise InputError(str(error)) from None
        samples = isolated.samples
        subject = ModelTarget("DynPower", "imported", isolator=isolator, idle=isolated.idle)
    return train(samples, subject, {"full": list(samples.features)}, trainers, gate)


def evaluate_model(model: PowerModel, samples: Samples) -> Evaluation:
    """Return a power model's predictions and errors on test samples.

    For a model of the power above idle (DynPower), idle power is first subtracted from the samples.
    """
    if model.output == "DynPower" and model.idle:
        samples = subtract_idle(samples, model.idle)
    predicted_w = model.predict(samples.features)
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(np.square(predicted_w).sum() + samples.power_w.sum())
    errors = Errors.between(samples.power_w, predicted_w) if is_finite else None
    return Evaluation(
        samples, predicted_w, errors, 100 * float(model.is_outside(samples.features).mean())
    )


def predict_table(
    model: PowerModel, table: PowerTable, power_column: str | None
) -> tuple[dict[str, list[Any]], list[str]]:
    """Estimate the watts of each row of a table. Return output columns and user notes."""
    features = table.columns(model.feature_names)
    watts = {"estimated_power_w": model.predict(features)}
    if model.output == "DynPower":
        clocks = [
            name for name in (model.idle.clocks if model.idle else []) if table.heading([name])
        ]
        dynamic_w = watts.pop("estimated_power_w")
        idle_w = model.idle.power_w(features | table.columns(clocks)) if model.idle else None
        watts["estimated_dynamic_w"] = dynamic_w
        if idle_w is not None:
            watts["idle_w"] = idle_w
        watts["estimated_power_w"] = dynamic_w if idle_w is None else dynamic_w + idle_w
    is_outside = model.is_outside(features)
    trained_on = model.machine.node_type if model.machine else "an imported table"
    notes = [f"These are estimates, by a {model.trainer} model of {trained_on}."]
    if is_outside.any():
        notes.append(
            f"{is_outside.sum()} of {len(is_outside)} rows lie outside its trained ranges."
        )
    if power_column or table.heading(POWER_NAMES):
        watts["measured_w"] = table.power_w([power_column] if power_column else POWER_NAMES)
        notes += _error_notes(watts["measured_w"], watts["estimated_power_w"])
    columns: dict[str, list[Any]] = {"line": table.lines}
    if table.names_workloads:
        columns["workload"] = table.workloads()
    for name, values in watts.items():
        columns[name] = [each if np.isfinite(each) else None for each in values.tolist()]
    return columns | {"outside_trained_range": is_outside.tolist()}, notes


def _error_notes(measured_w: Floats, estimated_w: Floats) -> list[str]:
    """Return a note on how far the estimates are from the measured watts, if any were measured."""
    has_both = (measured_w > 0) & (estimated_w < 1e100)
    if not has_both.any():
        return []
    error = Errors.between(measured_w[has_both], estimated_w[has_both])
    return [
        f"In {error.rows} measured rows, it is off by {error.mae_w:.3g} W ({error.mape_pct:.3g}%)."
    ]
