"""The stack: the Postgres, Airflow and one-node Kubernetes that cotenant runs on this machine.

`lifecycle` starts and stops these services, `status` checks them, and `supervisor` restarts what
dies. `postgres`, `airflow` and `node` set up one each. `processes` runs them as daemons, `services`
finds the running ones, and `state` stores their ports and passwords.

`embedded_site` describes the node's CPU cores as a site, and `gpus` does so for this machine's
GPUs. `pod_software` installs what the demo's pods run, and `gguf_conversion` converts its model.
`run_software` adds what another run needs: `pytorch`, and `model_files`, which downloads models and
passes them to `gguf_converter`. `cache` keeps the downloads.

For the commands, `preview` validates a DAG run, and `dag_runs` starts, follows and stops it.
`connections` reads Airflow's connections, `clusters` opens Kubernetes clients, `site_setup` holds
`discover` and `doctor`, and `progress` prints messages. `compose_checks` holds the health checks of
the Docker Compose deployment.
"""
