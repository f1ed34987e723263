"""Readers of the result files of AIPerf, GuideLLM and `vllm bench serve`.

Each reader gives a `results.ToolResult`, and `point_values` computes a point's metrics from those.
`reading` picks the reader for a path. Nothing here reaches the warehouse.
"""
