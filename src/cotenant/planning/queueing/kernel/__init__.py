"""The queue simulator's event loop, compiled with Numba.

`state` holds its data and the queue of waiting jobs, `events` is the loop, and `occupancy` gives
jobs their GPUs. An edit to any file in this folder makes Numba compile the loop again.
"""
