"""The reports of power models.

`report` is that of a power run, and `table_fit` that of models fitted to a user's table.
`tenant_energy` is the section of a study's page that splits a GPU's power among its tenants.
"""
