"""Node probes: standard tools such as fio, iperf3 and vmstat, run in pods and parsed into values.

A probe is a YAML template. It runs in the DAG `node_probe`, or beside a benchmark as a watcher.

- `plan` plans a `node_probe` job, and `planned_probe` one probe within a job or run.
- `pods` and `runner` build each pod and its command.
- `steps` and `execution` run the pods and stream their logs.
- `parser` turns a log into values, which `store` saves.
- `findings` and `report` show them.
"""
