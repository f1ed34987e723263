"""Fills a warehouse as the probes' tasks would."""

from uuid import uuid4

from cotenant.config.catalogue import Catalogue
from cotenant.config.job_plans import JobPlan
from cotenant.config.probe_templates import Probe
from cotenant.config.site import Site
from cotenant.jobs.node_job import JobRow
from cotenant.probes.store import ProbeOwner, ProbeRecord, StoredLog


def open_probe_job(engine, site="example", job_id=None):
    job_id = job_id or uuid4()
    plan = JobPlan(site=Catalogue().get(Site, site), settings={"site": site}, time_limit_s=60)
    return ProbeOwner(
        "job_id", job_id, JobRow(engine, job_id).open_attempt(plan, "node_probe", "m")
    )


def close_probe_job(engine, owner, *problems):
    JobRow(engine, owner.id).close(owner.attempt, "; ".join(problems) or None)


def beside(attempt):
    """Return the owner of the probes that run alongside a benchmark's `StoredAttempt`."""
    return ProbeOwner("run_id", attempt.run_id, attempt.number)


def store_probe(engine, owner, probe, pods, node="example-node", close=True, **described):
    """Store a probe with its pods' logs, and return the probe's id.

    `probe` is a template or its name. `pods` maps a pod's name, such as `main-1`, to its log as
    text or bytes.
    """
    probe = Catalogue().get(Probe, probe) if isinstance(probe, str) else probe
    row, failures = ProbeRecord(engine, owner, probe.name), []
    shape = "beside" if owner.column == "run_id" else probe.shapes[0]
    usual = {"site": "example", "device_kind": "cpu", "options": probe.chosen({}), "addons": []}
    row.open(**{"shape": shape, "template": probe.model_dump(mode="json"), **usual, **described})
    for name, text in pods.items():
        row.add_manifest({"kind": "Pod", "metadata": {"name": name}})
        (pod := row.pod(name)).open(name.partition("-")[0])
        pod.note(node=node)
        if not (log := StoredLog(pod, probe)).cursor:
            log.add(text.decode() if isinstance(text, bytes) else text, "2027-01-15T08:00:00Z 1")
        failures += [log.close(None)] if close else []
    if close:
        row.close(next(filter(None, failures), None))
    return row.probe_id


def custom_log(*outputs, end="0 finished", shape="alone"):
    """Return the log that the probe runner prints for `custom`, with one section per output."""
    lines = [f'COTENANT SETTINGS 2027-01-15T12:00:00Z {{"format": 1, "shape": "{shape}"}}']
    for second, output in enumerate(outputs, start=1):
        time = f"2027-01-15T12:00:{second:02}Z"
        lines += [f'COTENANT SECTION {time} {{"step": "command"}}', f"| {output}"]
        lines += [f"COTENANT EXIT {time} 0 exited"]
    lines += [f"COTENANT END 2027-01-15T12:01:00Z {end}"] if end else []
    return "".join(f"{line}\n" for line in lines)
