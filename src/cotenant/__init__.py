"""Measures how to share GPUs.

The public interface is `cotenant.results` and `cotenant.orchestration.builders`. All other
modules are internal.
"""
