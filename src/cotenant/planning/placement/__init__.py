"""A simulator of pod placement on a cluster of mixed GPUs, and of the fragmentation it causes.

It follows the method of the FGD (fragmentation gradient descent) paper: pods arrive in random order
until they ask for 130% of the GPUs, and none ever leaves.

`sweep` is the entry point. It reads tables (or a real cluster, through `replay`) into the types of
`model`, and runs each `scenario`. `summary` averages the repeats. `engine`, `fleet`, `policies` and
`fragmentation` are the Numba kernels.
"""
