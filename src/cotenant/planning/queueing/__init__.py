"""A simulator of a GPU job queue that sends jobs to the cloud when they have waited too long.

It follows the Starburst paper, and adds jobs that share a GPU. Times are in hours.

`sweep` is the entry point, and `options` defines its grid. `workloads` makes the `jobs`, at random
or from a file (`job_files`, `sacct`). `simulation` applies the waiting policy and runs one grid
point in the Numba `kernel`, and `metrics` evaluates the result.
"""
