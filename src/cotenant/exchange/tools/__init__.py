"""Readers of the result files of AIPerf, GuideLLM and `vllm bench serve`.

`aiperf_export` with `aiperf_summary`, `guidellm` and `vllm_bench` each give a `results.ToolResult`,
and `point_values` computes a point's metrics from those. `reading` picks the reader for a path.
Nothing here reaches the warehouse.
"""
