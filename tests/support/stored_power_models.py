"""Trains and stores the models of a synthetic power run."""

from cotenant.power import steps as power_training
from cotenant.power.params import TrainingParams
from tests.support.power_jobs import power_job
from tests.support.power_recordings import gpu_recording

QUICK = ["linear", "clock_aware"]


def quick_params(**choices):
    return TrainingParams(**{"abs_trainers": QUICK, "dyn_trainers": QUICK} | choices)


def trained_job(engine, recording=None, job_id=None, **choices):
    job_id, params = job_id or power_job(engine), quick_params(**choices)
    power_training.extract(engine, job_id, recording or gpu_recording(), params)
    power_training.isolate(engine, job_id, params)
    power_training.train(engine, job_id, params)
    return job_id
