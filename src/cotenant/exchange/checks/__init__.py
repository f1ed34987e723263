"""Recomputes the figures of a bundle from its raw files."""
