"""Parses what a run's pods report, and computes the metrics from it. It does no network I/O.

- `pod_output`: parses the pods' files into telemetry samples and the request types of `records`.
- `request_metrics`: throughput (`tokens_per_s`), latency, goodput and fairness.
- `validity`: the flags that exclude a point.
- `point_values`: those metrics and flags for one point, as the rows that `benchmark.store` writes.
- `energy`: a GPU's energy in a window, from its samples.
- `engine`, `gpu_state`: what an engine and a GPU report about themselves.
"""
