"""One execution of a probe, as pages and terminals show it.

Findings from the warehouse.

Probes for a report, read from the views.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from cotenant.config.probe_templates import TIMING_VALUES, Probe
from cotenant.probes.parser import LogSummary, Section
from cotenant.reporting.formats import grouped
from cotenant.warehouse.reading import Reader, Row, can_read, rows_of

_SAME_NODE = "it shared the launcher's node, so its figures crossed no network"


@dataclass(frozen=True)
class Findings:
    # As in the views `probes` and `probe_pods`.
    probe: Row
    pods: Sequence[Row]
    # Each is one sample of a series, or several neighbouring ones.
    stretches: Sequence[Row]

    @classmethod
    def of_log(cls, probe: Probe, sections: Sequence[Section], summary: LogSummary) -> "Findings":
        settings = summary.settings or {}
        where = {"pod": str(settings.get("pod", "main")), "node": None}
        row = {
            "probe": probe.name,
            "template": probe.model_dump(mode="json"),
            "options": options if isinstance(options := settings.get("options"), dict) else {},
            "status": summary.status,
            "failure": summary.failure,
        }
        stretches = [
            where
            | {"metric": each.name, "unit": each.unit, "labels": each.labels}
            | {"taken_at": each.time, "samples": 1}
            | dict.fromkeys(("mean", "lowest", "highest"), each.value)
            for section in sections
            for each in section.readings
        ]
        return cls(row, [where | summary._asdict()], stretches)

    @cached_property
    def flags(self) -> list[dict[str, str]]:
        own = [
            {"pod": pod["pod"], "flag": flag, "reason": reason}
            for pod in self.pods
            for flag, reason in (pod["flags"] or {}).items()
        ]
        launchers = {pod["node"] for pod in self.pods if pod.get("role") == "launcher"} - {None}
        return own + [
            {"pod": pod["pod"], "flag": "same_node", "reason": _SAME_NODE}
            for pod in self.pods
            if pod.get("role") == "worker" and pod["node"] in launchers
        ]

    @cached_property
    def caveats(self) -> list[str]:
        counts = {row["samples"] for row in self.figures if row["metric"] not in TIMING_VALUES}
        caveats = {
            "Its means and flags cover the whole run, start-up and pauses included.": (
                self.probe.get("shape") == "beside" and counts
            ),
            "A mean leaves out the samples that lack its figure, such as an idle program's.": (
                len(counts) > 1
            ),
        }
        return [caveat for caveat, applies in caveats.items() if applies]

    @cached_property
    def _from_several_pods(self) -> set[str]:
        pods = Counter(metric for metric, _ in {(r["metric"], r["pod"]) for r in self.stretches})
        return {metric for metric, count in pods.items() if count > 1}

    @cached_property
    def figures(self) -> list[dict[str, Any]]:
        """Each series over its whole time. What is plotted comes first."""
        series: dict[object, list[Row]] = {}
        for row in self.stretches:
            key = (row["pod"], row["metric"], row["unit"], *sorted(row["labels"].items()))
            series.setdefault(key, []).append(row)
        plots = self.probe["template"].get("plots", [])
        plotted = [name for plot in plots for name in plot["values"]]
        metrics = dict.fromkeys([*plotted, *(row["metric"] for row in self.stretches)])
        place = {metric: index for index, metric in enumerate(metrics)}
        return sorted(map(_whole, series.values()), key=lambda row: place[row["metric"]])

    def subject_of(self, row: Row) -> str:
        """Such as `sda` or `block kib 4`, led by the pod and its node if several gave values."""
        source = [" on ".join(filter(None, (row["pod"], row["node"])))]
        labels = [
            text if text[:1].isalpha() else f"{name.replace('_', ' ')} {text}"
            for name, text in row["labels"].items()
        ]
        return ", ".join([*(source if row["metric"] in self._from_several_pods else []), *labels])


def _whole(rows: Sequence[Row]) -> dict[str, Any]:
    samples = sum(row["samples"] for row in rows)
    lowest, highest = min(row["lowest"] for row in rows), max(row["highest"] for row in rows)
    mean = sum(row["mean"] * (row["samples"] / samples) for row in rows)
    return {key: rows[0][key] for key in ("pod", "node", "metric", "labels", "unit")} | {
        # Rounding must not carry a steady figure past its own bounds.
        "mean": min(max(mean, lowest), highest),
        "lowest": lowest,
        "highest": highest,
        "samples": samples,
    }


# A cleared job runs only its failed probes again.
_OF_JOB = """
    SELECT * FROM (
        SELECT DISTINCT ON (probe) * FROM results.probes WHERE job_id = %s
        ORDER BY probe, attempt DESC) latest
    ORDER BY started_at, probe"""
# Of every attempt, since a resumed run keeps the points of its earlier ones.
_BESIDE = """
    SELECT p.*, r.arm, r.round FROM results.probes p JOIN results.runs r USING (run_id)
    WHERE run_id = ANY (%s) ORDER BY p.started_at, p.probe"""
# The site counts too, since two clusters may each have a node of one name.
_NEAREST = """
    WITH spans AS (
        SELECT site, node, min(started_at) AS first, max(coalesce(ended_at, now())) AS last
        FROM results.runs WHERE run_id = ANY (%s) AND origin = 'measured' GROUP BY site, node),
    candidates AS (
        SELECT p.*, s.node, extract(epoch FROM CASE
            WHEN p.started_at < s.first THEN p.started_at - s.first
            WHEN p.started_at > s.last THEN p.started_at - s.last
            ELSE interval '0' END)::double precision AS after_runs_s
        FROM spans s JOIN results.probes p ON p.site = s.site AND s.node = ANY (p.nodes)
        WHERE p.job_id IS NOT NULL AND p.status <> 'running' AND EXISTS (
            SELECT FROM results.probe_values v WHERE v.probe_id = p.probe_id AND v.node = s.node))
    SELECT DISTINCT ON (site, node, probe) * FROM candidates
    ORDER BY site, node, probe, abs(after_runs_s), started_at DESC"""
_STRETCHES = """
    SELECT pod, node, metric, unit, labels, max(taken_at) AS taken_at, count(*) AS samples,
        avg(value::numeric)::double precision AS mean, min(value) AS lowest, max(value) AS highest
    FROM results.probe_values JOIN (
        SELECT pod, max(section) AS sections FROM results.probe_sections WHERE probe_id = %s
        GROUP BY pod) counted USING (pod)
    WHERE probe_id = %s
    GROUP BY pod, node, metric, unit, labels, (section - 1) * %s::bigint / sections
    ORDER BY pod, min(ARRAY[section, position])"""
_KEYS = {
    "pods": "pod",
    "sections": "pod, section",
    "values": "pod, section, position",
}


def probes_of_job(connection: Reader, job_id: UUID) -> list[Row]:
    return rows_of(connection, _OF_JOB, job_id)


def probes_beside(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    return rows_of(connection, _BESIDE, list(run_ids)) if can_read(connection, "probes") else []


def nearest_probes(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    """Of each kind, the one with values from the runs' node that is nearest to them in time."""
    return rows_of(connection, _NEAREST, list(run_ids)) if can_read(connection, "probes") else []


def read_stretches(connection: Reader, probe_id: UUID, most: int) -> list[Row]:
    """Each series, with neighbouring samples joined until it has at most `most` points."""
    return rows_of(connection, _STRETCHES, probe_id, probe_id, most)


def rows_under(connection: Reader, view: str, probe_ids: Sequence[UUID]) -> list[Row]:
    order = _KEYS[view]
    query = f"SELECT * FROM results.probe_{view} WHERE probe_id = ANY (%s) ORDER BY probe, {order}"
    return rows_of(connection, query, list(probe_ids)) if probe_ids else []


POINTS_A_LINE = 240
_BULKY = ("template", "manifests")


def read_findings(connection: Reader, probes: Sequence[Row]) -> list[Findings]:
    """A probe whose row names a `node` is shown as that node's pods saw it."""
    ids = [probe["probe_id"] for probe in probes]
    pods = grouped(rows_under(connection, "pods", ids), "probe_id")
    found = []
    for probe in probes:
        stretches = read_stretches(connection, probe["probe_id"], POINTS_A_LINE)
        own = pods.get((probe["probe_id"],), [])
        if node := probe.get("node"):
            stretches, own = ([r for r in rows if r["node"] == node] for rows in (stretches, own))
        found.append(Findings(probe, own, stretches))
    return found


def without_bulk(probes: Sequence[Row]) -> list[Row]:
    return [{key: value for key, value in row.items() if key not in _BULKY} for row in probes]
