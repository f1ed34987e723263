"""Finds how many devices a demand needs under each sharing mode, and which services share one.

Start at `fleet.size_fleet`. `replicas` gives the safe load of one replica, from a run's measured
`capacity` and its `fitted_server`. Two kinds of way rest on that:

- A way of equal tenants is one of the measured `configurations`, with its `device_counts`.
- A `packed` way takes replicas from `profiles`, leaves their `packing` to an integer program, and
  checks its `mixes` against the stored runs.

Both have a `layout`, and `rows` types the result. `summary_table` reads runs that were measured
elsewhere.
"""
