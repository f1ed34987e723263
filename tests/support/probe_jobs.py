"""Reads what a DAG run of `node_probe` has stored on a real stack."""


def stored(run, view):
    job = "SELECT job_id FROM results.node_jobs WHERE dag_run_id = %s"
    query = f"SELECT * FROM results.{view} t WHERE job_id IN ({job}) ORDER BY t"
    return run.stack.rows(query, run.run_id)


def by_probe(run):
    """Return the row of each probe's last attempt, by the probe's name."""
    return {row["probe"]: row for row in sorted(stored(run, "probes"), key=lambda r: r["attempt"])}


def values(run, probe, metric):
    return [
        row
        for row in stored(run, "probe_values")
        if (row["probe"], row["metric"]) == (probe, metric)
    ]
