"""Creates and reads the warehouse rows of power runs."""

from uuid import uuid4

from cotenant.config.catalogue import Catalogue
from cotenant.config.job_plans import JobPlan
from cotenant.config.site import Site
from cotenant.jobs.node_job import JobRow


def power_job(engine, site="example", job_id=None):
    """Store the job row that a power run's samples and models belong to, and return its id."""
    job_id = job_id or uuid4()
    plan = JobPlan(site=Catalogue().get(Site, site), settings={}, time_limit_s=60)
    JobRow(engine, job_id).open_attempt(plan, "power_model", f"manual_{job_id}")
    return job_id


def job_rows(run, view="node_jobs", order="1"):
    """Return the rows of a view that belong to a DAG run's job on a real stack."""
    job = "SELECT job_id FROM results.node_jobs WHERE (dag_id, dag_run_id) = (%s, %s)"
    query = f"SELECT * FROM results.{view} WHERE job_id IN ({job}) ORDER BY {order}"
    return run.stack.rows(query, run.dag_id, run.run_id)


def step_means(run, name):
    """Return every step except the rest periods, with the mean of the series `name`.

    For an energy counter, the mean is the power in watts.
    """
    [job] = job_rows(run)
    query = """
        SELECT p.*, coalesce(avg(feature_value), (max(energy_counter_j) - min(energy_counter_j))
            / extract(epoch FROM max(sampled_at) - min(sampled_at))) AS mean
        FROM results.power_steps p JOIN results.power_samples s USING (job_id, step)
        WHERE job_id = %s AND kind <> 'rest' AND name = %s AND scope IS DISTINCT FROM 'background'
        GROUP BY p.job_id, p.step, kind, load, level, locked_core_mhz, started_at, ended_at, work,
            work_unit
        ORDER BY step"""
    return run.stack.rows(query, job["job_id"], name)
