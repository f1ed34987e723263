"""Reads AIPerf's kept folders again, for the check of a bundle."""

from collections.abc import Mapping
from pathlib import Path

from cotenant.exchange.entries import Row, Source
from cotenant.exchange.tool_sources import read_again


def read_folders(exports: Mapping[str, Path], given: Row, slo: Row, phase: str | None) -> Source:
    options = {"folders": {name: name for name in exports}, "given": given, "slo": slo}
    return read_again("aiperf", options | {"phase": phase}, exports.__getitem__)
