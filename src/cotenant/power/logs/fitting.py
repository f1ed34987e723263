"""Trains on one table, and only then looks at another.

A stored model's estimates for the rows of a user's table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotenant.common.errors import CotenantError, InputError
from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from cotenant.power.params import Gate, Isolator, Trainer
from cotenant.power.train.features import Floats, Samples
from cotenant.power.train.isolation import idle_profile, isolate, less_idle
from cotenant.power.train.model import Errors, PowerModel
from cotenant.power.train.outcome import Outcome, Subject
from cotenant.power.train.training import train


@dataclass(frozen=True)
class Tested:
    samples: Samples
    predicted_w: Floats
    # Missing if a prediction overflowed.
    errors: Errors | None
    outside_pct: float


def fit_table(
    samples: Samples, isolator: Isolator | None, trainers: Sequence[Trainer], gate: Gate
) -> Outcome:
    """AbsPower, or with an isolator DynPower, from all of the features."""
    if isolator is None:
        subject = Subject("AbsPower", "imported", idle=idle_profile(samples))
    else:
        whole = fit_table(samples, None, trainers, gate).candidates if isolator == "trainer" else []
        try:
            isolated = isolate(samples, isolator, [each.model for each in whole if each.model])
        except CotenantError as error:
            raise InputError(str(error)) from None
        samples = isolated.samples
        subject = Subject("DynPower", "imported", isolator=isolator, idle=isolated.idle)
    return train(samples, subject, {"full": list(samples.features)}, trainers, gate)


def try_on(model: PowerModel, samples: Samples) -> Tested:
    if model.output == "DynPower" and model.idle:
        samples = less_idle(samples, model.idle)
    predicted_w = model.predict(samples.features)
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(np.square(predicted_w).sum() + samples.power_w.sum())
    errors = Errors.between(samples.power_w, predicted_w) if is_finite else None
    return Tested(
        samples, predicted_w, errors, 100 * float(model.is_outside(samples.features).mean())
    )


def predict_table(
    model: PowerModel, table: PowerTable, power_column: str | None
) -> tuple[dict[str, list[Any]], list[str]]:
    """The columns to print, and what to say of them."""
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
    of = model.machine.node_type if model.machine else "an imported table"
    notes = [f"These are estimates, by a {model.trainer} model of {of}."]
    if is_outside.any():
        notes.append(
            f"{is_outside.sum()} of {len(is_outside)} rows lie outside its trained ranges."
        )
    if power_column or table.heading(POWER_NAMES):
        watts["measured_w"] = table.power_w([power_column] if power_column else POWER_NAMES)
        notes += _errors(watts["measured_w"], watts["estimated_power_w"])
    columns: dict[str, list[Any]] = {"line": table.lines}
    if table.names_workloads:
        columns["workload"] = table.workloads()
    for name, values in watts.items():
        columns[name] = [each if np.isfinite(each) else None for each in values.tolist()]
    return columns | {"outside_trained_range": is_outside.tolist()}, notes


def _errors(measured_w: Floats, estimated_w: Floats) -> list[str]:
    has_both = (measured_w > 0) & (estimated_w < 1e100)
    if not has_both.any():
        return []
    off = Errors.between(measured_w[has_both], estimated_w[has_both])
    return [f"In {off.rows} measured rows, it is off by {off.mae_w:.3g} W ({off.mape_pct:.3g}%)."]
