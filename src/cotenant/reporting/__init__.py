"""What all reports share: the `Report` protocol, caveats, output formats, pages and charts.

Each feature builds its own report from these, in its `report` package. `cotenant.reports` finds
the report of an id.
"""
