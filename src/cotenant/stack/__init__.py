"""Internal. The embedded services: Postgres, Airflow and a one-node Kubernetes."""
