"""The report of a simulation.

`report` holds its tables, page and terminal output, and `caveats` its warnings. `placement`,
`queueing`, `sizing` and `stranded` each prepare one kind of simulation, and `charts` draws them.
"""
