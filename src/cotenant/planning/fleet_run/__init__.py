"""The work of the DAG `size_fleet`, which runs what a fleet's plan lacks until it is verified.

`params` holds the DAG's params, and `request` checks them against the sites. `next_step` decides
what to run next, and is pure. `steps` reads and writes the warehouse for the DAG's tasks.
"""
