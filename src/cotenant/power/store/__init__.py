"""Stores power runs in the warehouse, and reads them back.

`recordings` holds the raw readings and training rows, `models` the trained models, and
`tenant_energy` each benchmark's energy split among its tenants.
"""
