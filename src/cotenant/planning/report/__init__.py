"""The report of a simulation.

`report` holds its tables, page and terminal output, and `caveats` its warnings. `charts` draws the
charts and prepares the placement and queueing pages. `sizing` and `stranded` show those two kinds.
"""
