"""The report of a simulation.

`report` holds its tables, page and terminal output, and `caveats` its warnings. `charts` draws the
charts and prepares the placement and queueing pages. `sizing` shows how many devices a fleet needs,
and `stranded` shows the idle GPUs that a cluster's pods cannot use.
"""
