"""The steps of a benchmark run, as plain functions. `orchestration.dags.benchmark` orders them.

`deploy` prepares the node and starts the pods, `evidence` verifies the sharing mode, `load`
measures each load level through `load_batch`, and `teardown` saves what is left. Meanwhile
`samples` stores the collector's telemetry, and `watchers` runs probes beside the tenants.
"""
