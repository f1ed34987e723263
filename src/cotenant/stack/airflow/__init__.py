"""The embedded Airflow.

`services` configures, migrates, starts and stops it, and each service runs `main`. Commands reach
it through its REST API, with the client in `api`.
"""
