"""The `plan` commands, with their common options and steps in `shared`.

`fit` says whether models fit in one GPU's memory, `size` counts the GPUs that a demand needs,
`place` simulates placement policies, `burst` simulates a job queue that overflows to the cloud, and
`stranded` finds capacity that a cluster cannot use.
"""
