"""Verifies a bundle without a database, by recomputing its tables from its raw files.

- `bundle`: the entry point, and the checks of structure and of imported and derived rows.
- `measured`: the checks of measured rows.
- `findings`: compares stored with recomputed rows, and collects the problems.
"""
