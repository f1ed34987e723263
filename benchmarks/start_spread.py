"""Measures how far apart the tenants' first requests are, against a plain script."""

from benchmarks.against_script import compare

if __name__ == "__main__":
    compare("spread of first requests", __doc__)
