"""The bundle format: a study or a run as a folder that others can verify, import and run again.

- `contents`: the folder's layout and hashes, and the settings and templates for running it again.
- `table_files`: its tables, as Parquet and CSV. `scrubbing`: the removal of secrets.
"""
