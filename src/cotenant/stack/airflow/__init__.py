"""The embedded Airflow: `services` runs it, `main` is its program, and `api` is its client."""
