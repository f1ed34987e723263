"""The steps of a benchmark run, as plain functions. `orchestration.dags.benchmark` orders them.

`deploy` prepares the node and starts the pods, `evidence` verifies the sharing mode, `load`
measures each load level, and `teardown` saves what is left. Meanwhile `watchers` runs probes beside
the tenants.
"""
