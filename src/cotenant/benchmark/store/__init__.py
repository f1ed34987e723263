"""Writes a benchmark run to the warehouse.

- `runs`: the run's row, its attempts and its status.
- `measurements`: points, requests and evidence.
- `telemetry`: device samples, and the energy and flags that follow from them.
"""
