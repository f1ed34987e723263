"""The probes in a benchmark's report: those beside its runs, and the nearest from their node."""

from collections.abc import Sequence
from typing import Any

from cotenant.report.grouping import grouped
from cotenant.report.probes.charts import charts_of
from cotenant.report.probes.findings import Findings
from cotenant.report.probes.stored import read_findings
from cotenant.spec.estimate import duration
from cotenant.warehouse import probe_report_queries as queries
from cotenant.warehouse.reading import Reader, Row

# A study can have hundreds of watchers. Each run's own report draws its own.
MOST_DRAWN = 8
_DAY_S = 86_400


def probes_section(
    connection: Reader, beside: Sequence[Row], nearest: Sequence[Row]
) -> dict[str, Any] | None:
    if not beside and not nearest:
        return None
    ids = [probe["probe_id"] for probe in beside]
    pods = grouped(queries.rows_under(connection, "pods", ids), "probe_id")
    listed = [
        Findings(each, pods.get((each["probe_id"],), []), []) for each in beside[:-MOST_DRAWN]
    ]
    return {
        "listed": listed,
        "beside": read_findings(connection, beside[-MOST_DRAWN:]),
        "nearest": read_findings(connection, nearest),
        "charts_of": charts_of,
        "age": age,
    }


def age(after_runs_s: float) -> str:
    if not after_runs_s:
        return "between the runs"
    seconds = abs(after_runs_s)
    span = f"{round(seconds / _DAY_S)} days" if seconds >= 2 * _DAY_S else duration(seconds)
    return f"{span} {'after' if after_runs_s > 0 else 'before'} the measurement"
