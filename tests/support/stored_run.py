"""Fills a warehouse as a run's tasks would, and reads it as an analyst."""

from cotenant.benchmark.evidence.checks import Finding, Outcome
from cotenant.benchmark.store.measurements import Measurements
from cotenant.benchmark.store.runs import RunRow
from cotenant.config.levels import Level
from cotenant.study.store.facts import read_study
from cotenant.study.verdict.judgement import Judgement
from cotenant.warehouse.reading import ask, connect
from tests.support.builders import plan, steady

LOW, HIGH = Level(1, 2), Level(1, 4)


def rows_at(url):
    """Return a function that runs a query on the database at `url` and gives rows as dicts."""

    def rows(query, *params):
        columns, found = ask(url, query, params or None)
        return [dict(zip(columns, row, strict=True)) for row in found]

    return rows


def judgement_at(url, subject_id):
    with connect(url) as connection:
        return Judgement(read_study(connection, subject_id))


def pair():
    """Return steady loads for two tenants, the second of which starts half a second later."""
    return [steady("tenant-1"), steady("tenant-2", start_s=0.5)]


class StoredAttempt:
    """An open attempt of a run in the warehouse. Its plan is `made`, or the mode's default."""

    def __init__(
        self, engine, run_id, mode="cpu_quota", dag_run_id="manual", fingerprint="1", made=None
    ):
        self.run_id, self.row, made = run_id, RunRow(engine, run_id), made or plan(mode)
        self.number = self.row.open_attempt(made, f"bench_{mode}", dag_run_id, {"f": fingerprint})
        self.store = Measurements(engine, made, run_id, self.number)

    def prove(self, stage, verdict="holds"):
        """Store one piece of evidence with this verdict, for the stage "before" or "after"."""
        finding = Finding("tenant-1", "cores", Outcome(verdict, "expected", "observed", "raw"))
        self.store.add_evidence(stage, [finding])

    def finish(self, points, after="holds"):
        """Store the points and the evidence, and close the attempt.

        `after` is the verdict of the evidence after the load, or None to store no such evidence.
        """
        self.prove("before")
        for level, loads in points.items():
            self.store.add_point(level, loads)
        if after:
            self.prove("after", after)
        self.row.close(self.number)
