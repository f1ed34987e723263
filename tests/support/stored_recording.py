"""Stores a power recording in a warehouse, as a power run's tasks would."""

from cotenant.power.store.recordings import RecordingRows


def store_recording(engine, job_id, recording):
    rows = RecordingRows(engine, job_id)
    rows.begin(recording.machine)
    for step in recording.steps:
        rows.add_step(step)
    rows.extend([*recording.meters, *recording.features])
    rows.conclude({})
