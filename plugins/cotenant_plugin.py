"""Registers cotenant's Airflow plugin."""

from cotenant.orchestration.plugin import CotenantPlugin

__all__ = ["CotenantPlugin"]
