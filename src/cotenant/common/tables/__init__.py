"""The reader of users' CSV tables, which imports, planners and power logs all go through.

`sheets` defines the rules and gives a table row by row. `table` holds the same rows as typed
columns, for tables of millions of rows; it is the only module here that imports Arrow. `units`
converts the units in cells and headings.
"""
