"""What all reports share: the `Report` protocol, caveats, output formats, pages and charts.

`report` holds the protocol and the caveats, `formats` prints tables, CSV and JSON, `pages` renders
HTML, `charts` draws SVG, and `wording` formats numbers and names.

Each feature builds its own report from these, in its `report` package. `cotenant.reports` finds
the report of an id.
"""
