"""Moves results into and out of the warehouse.

- `importers/`, `tools/`, `entries`: import tables, published studies and other load tools' output.
- `bundle/`, `export`, `verify/`, `load_bundle`: write, check and import a bundle.
- `backup`, `upgrade`: copy a whole warehouse, and bring one up to date.
"""
