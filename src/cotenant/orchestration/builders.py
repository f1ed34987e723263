"""Builds cotenant's DAGs, for the bundled DAG files or for your own. This module is public."""

from cotenant.orchestration.dags.benchmark import build_bench_dag, build_bench_dags
from cotenant.orchestration.dags.endpoints import build_endpoints_dag
from cotenant.orchestration.dags.fleet import build_fleet_dag
from cotenant.orchestration.dags.janitor import build_janitor_dag
from cotenant.orchestration.dags.power import build_power_dag
from cotenant.orchestration.dags.probes import build_probe_dag
from cotenant.orchestration.dags.study import build_compare_dag
from cotenant.orchestration.dags.sweeps import build_burst_dag, build_placement_dag

__all__ = [
    "build_bench_dag",
    "build_bench_dags",
    "build_burst_dag",
    "build_compare_dag",
    "build_endpoints_dag",
    "build_fleet_dag",
    "build_janitor_dag",
    "build_placement_dag",
    "build_power_dag",
    "build_probe_dag",
]
