"""One execution of a probe, as pages and terminals show it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cotenant.analysis.probe_log import LogSummary, Section
from cotenant.spec.probe_templates import TIMING_VALUES, Probe
from cotenant.warehouse.reading import Row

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
