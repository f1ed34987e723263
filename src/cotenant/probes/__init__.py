"""Node probes: standard tools such as fio, iperf3 and vmstat, run in pods and parsed into values.

A probe is a YAML template. It runs in the DAG `node_probe`, or beside a benchmark as a watcher.

- `plan` plans a `node_probe` job, and `planned_probe` and `addons` one probe within a job or run.
- `pods` and `runner` build each pod and its command.
- `steps` and `execution` run the pods, and `following` streams their logs.
- `parser` and `readers` turn a log into values, which `store` saves.
- `findings`, `charts` and `report` show them.
"""
