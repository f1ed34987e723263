"""Judges whether a sharing mode was really in force, from what was observed of its tenants.

`checks` has the CPU checks and the common types. `gpu_checks` has the GPU checks, and
`gpu_observations` holds what they read. Everything here is pure: `benchmark.steps` collects the
observations.
"""
