"""Measures how long the device idles between two points, against a plain script."""

from benchmarks.against_script import compare

if __name__ == "__main__":
    compare("idle gap", __doc__)
