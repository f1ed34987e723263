"""Makes a workload from a model's hub id or folder, by reading the model's own small files.

`names` parses what a user typed. `remote` and `folder` read the `facts`, without the weights and
without running any of the model's code. From those, `kinds`, `weights` and `kv_cache` work out what
`workloads` puts together.
"""
