"""The queue simulator's event loop, compiled with Numba.

`state` lays out its data, `events` is the loop, `queue` holds the waiting jobs, and `occupancy`
gives jobs their GPUs. An edit to any file in this folder makes Numba compile the loop again.
"""
