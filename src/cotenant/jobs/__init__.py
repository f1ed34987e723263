"""The one life cycle of work on a node, shared by benchmark runs, power runs and probes.

`job` has the lease and the attempts, `teardown` gives the node back, and `janitor` cleans up after
jobs that died. `interruptions` records stops and crashes, and `frozen_files` stores a job's inputs.
`node_job` is for power runs and probes, which have tables of their own.
"""
