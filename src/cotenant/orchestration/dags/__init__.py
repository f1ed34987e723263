"""One module for each kind of DAG, with its tasks."""
