"""One benchmark run: the tenants of one sharing mode on a device, measured under load.

`plan` decides what to run, `deploy` builds and watches the pods, and `evidence` verifies the mode.
`load` sends the requests, `metrics` computes the results, `store` writes them, and `faults` tests
the tenants' isolation. `steps` has the functions that the DAG's tasks call, and `run` the job and
attempt that they share.
"""
