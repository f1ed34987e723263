"""Verifies a bundle without a database, by recomputing its tables from its raw files.

- `bundle`: the entry point, and the checks of hashes and structure.
- `measured`, `imported`, `judged`: the checks of measured, imported and derived rows.
- `findings`: compares stored with recomputed rows, and collects the problems.
"""
