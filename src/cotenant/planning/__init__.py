"""Capacity planning: how many GPUs a workload needs, and how to schedule it on them.

- `fit` says whether models fit in the memory of one GPU, which `cards` describes as a site.
- `latency` predicts a server's latencies under traffic that was not measured.
- `sizing` counts the GPUs that a set of services needs, and packs the services on them.
- `fleet_run` has the steps of the DAG `size_fleet`, which measures what such a plan lacks.
- `deploy` writes the Kubernetes files of such a plan.
- `placement` simulates scheduling policies for pods that share GPUs.
- `queueing` simulates a job queue that sends its overflow to the cloud.
- `stranded` finds the idle GPUs of a real cluster that its pods cannot use.

`behaviour` describes a sharing mode's slowdown and overhead for the simulators, and
`measured_behaviour` derives that from a study. `sweep` runs a grid of simulations. For the sweep
DAGs, `params` validates the input, `simulations` builds the grid and `steps` runs it in batches.
`store` saves the results and `report` shows them.
"""
