"""What training gives.

An outcome as plain rows, the same for the warehouse and for a report that needs none.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.power.params import EnergySource, FeatureGroup, Isolator, Output, Trainer
from cotenant.power.train.features import Floats, Samples
from cotenant.power.train.model import Errors, IdleProfile, PowerModel
from cotenant.power.train.recording import Machine


class Subject(NamedTuple):
    """What is modelled, as `PowerModel` names it."""

    output: Output
    origin: Literal["measured", "imported"]
    energy_source: EnergySource | None = None
    component: str | None = None
    machine: Machine | None = None
    isolator: Isolator | None = None
    idle: IdleProfile | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    feature_group: FeatureGroup
    trainer: Trainer
    features: list[str]
    model: PowerModel | None = None
    # For each row, by a model that had not seen its cluster. NaN if it was never held out.
    held_out_w: Floats | None = None
    # Why there is no model.
    failure: str | None = None


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    samples: Samples
    # Each row's cluster; below 0 if it was never held out.
    clusters: NDArray[np.int64]
    candidates: list[Candidate]
    chosen: Candidate | None


Record = dict[str, Any]


def model_record(outcome: Outcome, candidate: Candidate) -> Record:
    own = candidate.model.assessment if candidate.model else None
    return {
        "energy_source": outcome.subject.energy_source,
        "component": outcome.subject.component,
        "output": outcome.subject.output,
        "feature_group": candidate.feature_group,
        "trainer": candidate.trainer,
        "features": candidate.features,
        "status": "trained" if own else "failed",
        "gate": own and own.gate,
        "reason": own.reason if own else candidate.failure,
        "chosen": candidate is outcome.chosen,
        "extrapolates_wildly": own and own.extrapolates_wildly,
        **error_columns("held_out", own.held_out if own else None),
        **error_columns("training", own.training if own else None),
        "baseline_mae_w": own and own.held_out_of_mean and own.held_out_of_mean.mae_w,
        "workloads": own and own.workloads,
        "clusters": own and own.clusters,
    }


def error_columns(prefix: str, errors: Errors | None) -> Record:
    return {
        f"{prefix}_mae_w": errors and errors.mae_w,
        f"{prefix}_mape_pct": errors and errors.mape_pct,
    }


def prediction_records(outcome: Outcome) -> list[Record]:
    """The chosen model's, for each row that was held out."""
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
