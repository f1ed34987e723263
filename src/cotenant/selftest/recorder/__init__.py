"""The part of the self-check that runs on the GPU machine.

It travels in the archive, so it imports only the standard library of Python 3.10 and itself.
"""
