"""The embedded services (Postgres, Airflow and a one-node Kubernetes), and their clients.

`lifecycle` starts and stops them, `status` checks them, and `supervisor` restarts what dies.
`preview` and `dag_runs` validate, start, follow and stop DAG runs. `node` is the Kubernetes node,
`gpus` gives it this machine's GPUs, and `site_setup` holds `discover` and `doctor`.
"""
