"""The steps of a power run that follow the recording. They need no node, and are safe to repeat."""

import logging
from uuid import UUID

from sqlalchemy import Engine, text

from cotenant.common.errors import CotenantError, InputError
from cotenant.power.params import Output, TrainingParams
from cotenant.power.publish import publish
from cotenant.power.record.recorder import PowerJob
from cotenant.power.store.models import store_outcome, trained_models, trained_outputs
from cotenant.power.store.recordings import (
    MeterName,
    Training,
    flags_of,
    load_recording,
    load_trainings,
    reuse_recording,
    store_extracted,
    store_isolated,
)
from cotenant.power.train import isolation
from cotenant.power.train.features import feature_groups
from cotenant.power.train.isolation import Isolated, idle_profile
from cotenant.power.train.model import PowerModel
from cotenant.power.train.outcome import ModelTarget
from cotenant.power.train.recording import Extracted, Recording, check_recording
from cotenant.power.train.recording import extract as extract_rows
from cotenant.power.train.training import train as train_all

logger = logging.getLogger(__name__)
_PROBLEMS = text("""
    SELECT energy_source, component, t.failure, t.isolation_failure, m.status, m.output, m.reason
    FROM results.power_trainings t
    LEFT JOIN results.power_models m USING (job_id, energy_source, component)
    WHERE job_id = :job_id ORDER BY 1, 2, m.output, m.trainer""")


def run_training_step(name: str, job: PowerJob) -> None:
    """Run `extract`, `isolate`, `train` or `publish`, and log what it has done."""
    engine, params = job.warehouse, job.plan.params
    match name:
        case "extract":
            lines = _extract_from_valid_meters(job)
        case "isolate":
            lines = isolate(engine, job.id, params)
        case "train":
            lines = train(engine, job.id, params)
        case "publish":
            lines = [publish(engine, job.plan.site.power.store, job.id, job.find_store_access)]
        case _:
            raise ValueError(f"{name} is not a step of the training")
    for line in lines:
        logger.info("%s", line)


def find_problems(job: PowerJob) -> list[str]:
    """Return why a power run failed though its tasks ran: an incomplete recording, or no model."""
    if job.needs_node and (cause := flags_of(job.warehouse, job.id).get("incomplete")):
        return [cause]
    return list(filter(None, [why_no_model(job.warehouse, job.id)]))


def check_abs_models(engine: Engine, params: TrainingParams) -> None:
    """Refuse training params that could train nothing, before any device time is spent."""
    if not (params.abs_trainers or params.dyn_trainers):
        raise InputError(
            "abs_trainers and dyn_trainers are both empty, so nothing would be trained"
        )
    if params.abs_models_from is None:
        if params.isolator == "trainer" and params.dyn_trainers and not params.abs_trainers:
            raise InputError("the trainer isolator needs abs_trainers or abs_models_from")
    elif params.isolator != "trainer":
        raise InputError(f"abs_models_from is for the trainer isolator, not for {params.isolator}")
    elif not any(
        "AbsPower" in each for each in trained_outputs(engine, UUID(params.abs_models_from))
    ):
        raise InputError(f"abs_models_from: the job {params.abs_models_from} has no AbsPower model")


def _extract_from_valid_meters(job: PowerJob) -> list[str]:
    """Check the recording, store the training rows of its valid meters, and return log lines.

    A retraining uses the earlier run's recording. Raise an error if no meter can be trusted.
    """
    if earlier := job.plan.params.retrain_from:
        reuse_recording(job.warehouse, job.id, UUID(earlier))
    valid, flags = check_recording(load_recording(job.warehouse, job.id))
    problems = [f"{name}: {reason}" for name, reason in flags.items()]
    if problems and not valid.meters:
        raise CotenantError(f"No meter can be trusted. {'; '.join(problems)}")
    return problems + extract(job.warehouse, job.id, valid, job.plan.params)


def extract(
    engine: Engine, job_id: UUID, recording: Recording, params: TrainingParams
) -> list[str]:
    """Turn each wanted meter's readings into training rows, store them, and return log lines."""
    meters: dict[MeterName, Extracted | str] = {}
    for meter in recording.meters:
        if meter.source in params.energy_sources:
            try:
                meters[meter.source, meter.name] = extract_rows(recording, meter, params)
            except CotenantError as error:
                meters[meter.source, meter.name] = str(error)
    if not meters:
        raise CotenantError(f"The recording has no meter of {' or '.join(params.energy_sources)}")
    store_extracted(engine, job_id, recording.machine, params, meters)
    lines = [
        f"{source} {name}: {each if isinstance(each, str) else f'{len(each.samples)} rows'}"
        for (source, name), each in meters.items()
    ]
    if all(isinstance(each, str) for each in meters.values()):
        raise CotenantError(f"No meter gave a row. {'; '.join(lines)}")
    return lines


def isolate(engine: Engine, job_id: UUID, params: TrainingParams) -> list[str]:
    """Subtract idle power from each meter's training rows, store the result, and return log lines.

    A meter for which this fails still gets its models of the total power (AbsPower).
    """
    lines = []
    for training in _trainings(engine, job_id) if params.dyn_trainers else []:
        result: Isolated | str
        try:
            models = _abs_models(engine, training, params) if params.isolator == "trainer" else []
            result = training.isolated or isolation.isolate(
                training.samples, params.isolator, models
            )
        except CotenantError as error:
            result = str(error)
        store_isolated(engine, training, params.isolator, result)
        outcome = result if isinstance(result, str) else result.note or f"by {params.isolator}"
        lines.append(f"{training.energy_source} {training.component}: {outcome}")
    return lines


def train(engine: Engine, job_id: UUID, params: TrainingParams) -> list[str]:
    """Train and store each meter's models of total and of above-idle power, and return log lines.

    Each set of models is stored when it is done, so a retry trains only what is missing.
    """
    outputs: tuple[Output, ...] = ("AbsPower", "DynPower")
    lines = [
        line
        for training in _trainings(engine, job_id)
        for output in outputs
        if (line := _train(engine, training, output, params))
    ]
    if problem := why_no_model(engine, job_id):
        raise CotenantError(problem)
    return lines


def why_no_model(engine: Engine, job_id: UUID) -> str | None:
    """Return why the job has trained no model at all, or None if it has trained one.

    A model that misses the accuracy gate still counts, since that is a finding and no failure.
    """
    with engine.connect() as connection:
        rows = connection.execute(_PROBLEMS, {"job_id": job_id}).all()
    if any(row.status == "trained" for row in rows):
        return None
    causes = dict.fromkeys(
        f"{row.energy_source} {row.component}: "
        + (row.failure or row.reason or row.isolation_failure or "no feature group was trained")
        for row in rows
    )
    return "; ".join(["no model was trained", *list(causes)[:5]])


def _trainings(engine: Engine, job_id: UUID) -> list[Training]:
    if not (trainings := load_trainings(engine, job_id)):
        raise CotenantError("There are no rows to train on; extract must succeed first")
    return trainings


def _abs_models(engine: Engine, training: Training, params: TrainingParams) -> list[PowerModel]:
    """Return a meter's total-power models, training them first unless an earlier job's are named.

    The isolator `trainer` uses them to estimate the power of background activity.
    """
    if params.abs_models_from is None:
        _train(engine, training, "AbsPower", params)
    job_id = UUID(params.abs_models_from) if params.abs_models_from else training.job_id
    stored = trained_models(engine, job_id, "AbsPower")
    if others := {each.node_type for each in stored} - {training.machine.node_type}:
        raise CotenantError(
            f"abs_models_from names models of {others.pop()}, not of {training.machine.node_type}"
        )
    meter = training.energy_source, training.component
    return [each.load() for each in stored if (each.energy_source, each.component) == meter]


def _train(
    engine: Engine, training: Training, output: Output, params: TrainingParams
) -> str | None:
    """Train and store one meter's AbsPower or DynPower models, and return a log line.

    Return None for DynPower if the power above idle has not been isolated.
    """
    name = training.energy_source, training.component, output
    if name in trained_outputs(engine, training.job_id):
        return f"{' '.join(name)}: trained already"
    subject = ModelTarget(output, "measured", *name[:2], training.machine)
    if output == "AbsPower":
        samples, trainers = training.samples, params.abs_trainers
        subject = subject._replace(idle=idle_profile(samples))
    elif isolated := training.isolated:
        samples, trainers = isolated.samples, params.dyn_trainers
        subject = subject._replace(isolator=isolated.isolator, idle=isolated.idle)
    else:
        return None
    groups = feature_groups(samples.features, samples.third_party, params.feature_groups)
    outcome = train_all(samples, subject, groups, trainers, params)
    store_outcome(engine, training.job_id, outcome)
    chosen = outcome.chosen and f"{outcome.chosen.trainer} on {outcome.chosen.feature_group}"
    return (
        f"{' '.join(name)}: of {len(outcome.candidates)} candidates, {chosen or 'none'} is chosen"
    )
