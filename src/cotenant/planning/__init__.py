"""Capacity planning: how many GPUs a workload needs, and how to schedule it on them.

- `sizing` counts the GPUs that a set of services needs.
- `placement` simulates scheduling policies for pods that share GPUs.
- `queueing` simulates a job queue that sends its overflow to the cloud.
- `stranded` finds the idle GPUs of a real cluster that its pods cannot use.

`behaviour` describes how a sharing mode was measured to behave, for the simulators. `sweep` runs a
grid of simulations, and `params`, `simulations` and `steps` do so for the sweep DAGs. `store` saves
the results and `report` shows them.
"""
