"""The result of a training, and its form as rows for the warehouse and for reports."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.power.params import EnergySource, FeatureGroup, Isolator, Output, Trainer
from cotenant.power.train.features import Floats, Samples
from cotenant.power.train.model import Errors, IdleProfile, PowerModel
from cotenant.power.train.recording import Machine


class ModelTarget(NamedTuple):
    """Which power is modelled: total or above idle, and of which meter and machine.

    The fields are copied into each `PowerModel`.
    """

    output: Output
    origin: Literal["measured", "imported"]
    energy_source: EnergySource | None = None
    component: str | None = None
    machine: Machine | None = None
    isolator: Isolator | None = None
    idle: IdleProfile | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """One algorithm's power model on one group of features, or why it could not be trained."""

    feature_group: FeatureGroup
    trainer: Trainer
    features: list[str]
    model: PowerModel | None = None
    # Each row's prediction by a model that had not seen its cluster, or NaN if never held out.
    held_out_w: Floats | None = None
    # Why there is no model.
    failure: str | None = None


@dataclass(frozen=True)
class Outcome:
    """All candidate models for one meter and output (AbsPower or DynPower), and the best one."""

    subject: ModelTarget
    samples: Samples
    # Each row's cluster of workloads, which is negative if the row was never held out.
    clusters: NDArray[np.int64]
    candidates: list[Candidate]
    chosen: Candidate | None


def model_record(outcome: Outcome, candidate: Candidate) -> dict[str, Any]:
    """Return a candidate's row for the table `power_models`, without its ids and its file."""
    assessment = candidate.model.assessment if candidate.model else None
    return {
        "energy_source": outcome.subject.energy_source,
        "component": outcome.subject.component,
        "output": outcome.subject.output,
        "feature_group": candidate.feature_group,
        "trainer": candidate.trainer,
        "features": candidate.features,
        "status": "trained" if assessment else "failed",
        "gate": assessment and assessment.gate,
        "reason": assessment.reason if assessment else candidate.failure,
        "chosen": candidate is outcome.chosen,
        "extrapolates_wildly": assessment and assessment.extrapolates_wildly,
        **error_columns("held_out", assessment.held_out if assessment else None),
        **error_columns("training", assessment.training if assessment else None),
        "baseline_mae_w": assessment
        and assessment.held_out_of_mean
        and assessment.held_out_of_mean.mae_w,
        "workloads": assessment and assessment.workloads,
        "clusters": assessment and assessment.clusters,
    }


def error_columns(prefix: str, errors: Errors | None) -> dict[str, Any]:
    """Return the columns PREFIX_mae_w and PREFIX_mape_pct, both None if `errors` is None."""
    return {
        f"{prefix}_mae_w": errors and errors.mae_w,
        f"{prefix}_mape_pct": errors and errors.mape_pct,
    }


def prediction_records(outcome: Outcome) -> list[dict[str, Any]]:
    """Return the chosen model's prediction for each row that was held out."""
    if outcome.chosen is None or (predicted_w := outcome.chosen.held_out_w) is None:
        return []
    return [
        {
            "row_number": row + 1,
            "workload": str(outcome.samples.workloads[row]),
            "cluster": int(outcome.clusters[row]) + 1,
            "measured_w": float(outcome.samples.power_w[row]),
            "predicted_w": float(predicted_w[row]),
        }
        for row in np.flatnonzero(outcome.clusters >= 0).tolist()
    ]
