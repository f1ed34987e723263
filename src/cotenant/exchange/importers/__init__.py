"""Imports results that were measured elsewhere into the warehouse, as a study.

`sources` reads the paths of an `import` command. `tables` turns a CSV table into entries, and
`tool_sources` does so for load tools' results. `store` writes the entries, and
`published` holds the studies that ship with cotenant.
"""
