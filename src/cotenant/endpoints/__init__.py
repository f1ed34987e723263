"""Measures model servers that already run, for `cotenant measure` and the DAG `measure_endpoints`.

It needs no Kubernetes. The load, the metrics and the tables are those of a benchmark run.

- `params` checks what was asked, `survey` asks each server what it serves, and `plan` plans a run.
- `client` sends single requests to a server, and keeps API keys out of whatever is stored.
- `agent` runs the load agent on this machine, and `steps` measures with it.
- `commands` finds, stops and closes the runs that a command has started, and not Airflow.
"""
