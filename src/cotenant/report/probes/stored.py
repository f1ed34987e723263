"""Findings from the warehouse."""

from collections.abc import Sequence

from cotenant.report.grouping import grouped
from cotenant.report.probes.findings import Findings
from cotenant.warehouse import probe_report_queries as queries
from cotenant.warehouse.reading import Reader, Row

POINTS_A_LINE = 240
_BULKY = ("template", "manifests")


def read_findings(connection: Reader, probes: Sequence[Row]) -> list[Findings]:
    """A probe whose row names a `node` is shown as that node's pods saw it."""
    ids = [probe["probe_id"] for probe in probes]
    pods = grouped(queries.rows_under(connection, "pods", ids), "probe_id")
    found = []
    for probe in probes:
        stretches = queries.stretches(connection, probe["probe_id"], POINTS_A_LINE)
        own = pods.get((probe["probe_id"],), [])
        if node := probe.get("node"):
            stretches, own = ([r for r in rows if r["node"] == node] for rows in (stretches, own))
        found.append(Findings(probe, own, stretches))
    return found


def without_bulk(probes: Sequence[Row]) -> list[Row]:
    return [{key: value for key, value in row.items() if key not in _BULKY} for row in probes]
