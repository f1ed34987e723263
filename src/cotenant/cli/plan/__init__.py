"""The `plan` commands, with their common options and steps in `shared`.

`size` counts the GPUs that a demand needs, `place` simulates placement policies, `burst` simulates
a job queue that overflows to the cloud, and `stranded` finds capacity that a cluster cannot use.
"""
