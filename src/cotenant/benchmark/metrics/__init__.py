"""Parses what a run's pods report, and computes the metrics from it. It does no network I/O.

- `records`, `aiperf_records`, `pod_output`: the request records and telemetry samples.
- `request_metrics`: throughput (`tokens_per_s`) and latency. `service_level` and `energy` add more.
- `validity`, `generator`, `other_work`: the flags that exclude a point.
- `point_values`: all of the above for one point, as the rows that `benchmark.store` writes.
- `engine`, `gpu_state`: what an engine and a GPU report about themselves.
"""
