"""Measures how long one mode holds the device, against a plain script with kubectl and AIPerf."""

from benchmarks.against_script import compare

if __name__ == "__main__":
    compare("device held", __doc__)
