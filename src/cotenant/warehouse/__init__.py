"""The Postgres warehouse: its private tables, its public views, and access to both.

- `tables` and `migrations/`: the private schema `store`.
- `views/`: the public schema `results`, as YAML. `schema` creates both schemas.
- `formulas`: what both the views and Python compute.
- `connection`, `reading`, `artifacts`: connecting and COPY, queries and raw files.

Each feature writes its own rows, from its `store` module or package. To upgrade a warehouse, call
`cotenant.exchange.upgrade`.
"""
