"""Derives the settings and templates with which a bundled study or run can be run again."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from cotenant.common.paths import bundled_dir
from cotenant.config.identity import STUDY_DAG_ID, bench_dag_id
from cotenant.config.params import is_param
from cotenant.exchange.bundle.contents import SETTINGS, Contents
from cotenant.warehouse.reading import Row


class Rerun(NamedTuple):
    """The DAG and the params that repeat a study or a run."""

    dag_id: str
    conf: Row

    @property
    def command(self) -> str:
        return f"cotenant run {self.dag_id} --conf {SETTINGS}"


def rerun_of(contents: Contents) -> Rerun | None:
    """Return how to repeat a bundle's runs, or None for imports, whose setup is unknown."""
    runs = contents.rows("runs", origin="measured")
    if not runs:
        return None
    if not contents.rows("studies"):
        return Rerun(bench_dag_id(runs[0]["mode"]), runs[0]["settings"])
    [study] = contents.rows("studies")
    settings = study["settings"]
    first_runs = {run["arm"]: run for run in sorted(runs, key=lambda run: -run["round"])}
    if study.get("conf") and (settings.get("grid") or settings.get("max_tenants")):
        # The arms follow from the grid or the search, so the original params are used.
        return Rerun(STUDY_DAG_ID, study["conf"])
    names = [name for name in settings.get("arms") or settings["modes"] if name in first_runs]
    # Later rounds have other seeds, so an arm without a first round takes the study's seed.
    arm_settings = [
        first_runs[name]["settings"]
        | ({"seed": settings["seed"]} if first_runs[name]["round"] > 1 else {})
        for name in names
    ]
    shared = {
        key: value
        for key, value in arm_settings[0].items()
        if is_param(key, value) and all(each.get(key) == value for each in arm_settings)
    }
    arms = [
        {"mode": first_runs[name]["mode"], "name": name}
        | {key: value for key, value in each.items() if key not in shared}
        for name, each in zip(names, arm_settings, strict=True)
    ]
    comparison = {key: settings[key] for key in ("rounds", "margin_pct") if key in settings}
    baseline = [name for name in settings.get("baseline", []) if name in names]
    return Rerun(STUDY_DAG_ID, shared | comparison | {"arms": arms, "baseline": baseline})


def bundled_templates(contents: Contents, shipped_too: bool = False) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each template and trace that the runs' plans hold.

    Templates that ship unchanged with this version are skipped, unless `shipped_too` is set. A site
    is never included.
    """
    for artifact in contents.rows("artifacts", kind="plan"):
        if artifact["name"] != "plan.json":  # This is the trace that the run replayed.
            yield f"templates/{artifact['name']}", contents.raw(artifact)
            continue
        plan = json.loads(contents.raw(artifact))
        for path, template in _templates(plan):
            shipped = bundled_dir() / "include" / path
            sha256 = hashlib.sha256(shipped.read_bytes()).hexdigest() if shipped.is_file() else None
            if shipped_too or sha256 is None or sha256 != plan["fingerprints"].get(path):
                fields = {key: value for key, value in template.items() if key != "name"}
                yield path, yaml.safe_dump(fields, sort_keys=False).encode()


def _templates(plan: Mapping[str, Any]) -> Iterator[tuple[str, Row]]:
    for kind in ("mode", "engine", "workload", "suite"):
        yield f"templates/{kind}s/{plan[kind]['name']}.yaml", plan[kind]
    for workload in plan.get("workloads", []):
        yield f"templates/workloads/{workload['name']}.yaml", workload
