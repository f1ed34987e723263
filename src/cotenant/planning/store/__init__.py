"""The warehouse side of planning.

`simulations` saves simulations and reads them back. `measurements` reads the benchmark results on
which simulations and sizings rest.
"""
