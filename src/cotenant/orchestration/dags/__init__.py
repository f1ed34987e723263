"""One module for each kind of DAG, with its tasks.

`benchmark` measures one sharing mode, and `study` compares several. `power` trains power models,
`probes` tests a node, `sweeps` runs simulations, and `janitor` cleans up after crashed jobs.
"""
