# The column comments that several files share, as YAML anchors. `schema.py` reads this file in
# front of each of the others, which define the views of the schema `results`. A view has:
#
#   grain:    its comment, which says what one row is and names the key
#   from:     the SQL after FROM
#   computed: the SQL of each column that is not simply `t.<name>`
#   columns:  each column's comment, in order. A key in parentheses inserts a group of columns.
#
# In the SQL, `{{ ... }}` calls a function of `formulas.py`.
# The views are public: a new column goes last, and none is renamed, retyped or removed.

shared:
  - &run_id The run. Joins to runs.
  - &attempt The attempt of the run that produced this row, from 1.
  - &labels
    mode: How the device was shared.
    origin: "measured, imported or simulated."
    device_kind: "gpu or cpu. A CPU figure says nothing about a GPU."
  - &figures
    requests: Successful measured requests.
    failed_requests: Measured requests that failed. They count toward no other figure.
    input_tokens: Prompt tokens of the successful requests, as the server counted them.
    output_tokens: Output tokens of the successful requests.
    cached_tokens: Prompt tokens that the server read from its prefix cache.
    window_tokens: Output tokens that arrived inside the common window.
    tokens_per_s: Output tokens that arrived inside the common window, per second. The figure to use.
    tokens_per_s_summed: >-
      Each tenant's tokens over its own whole phase, added up, as AIPerf's summaries give it.
      Never compare it with another kind.
    tokens_per_s_span: >-
      All tokens over the time from the first start to the last finish. Never compare it with
      another kind.
    ttft_p50_ms: Median time to first token, over the pooled successful requests.
    ttft_p99_ms: 99th percentile of that. With under 100 requests it is close to the maximum.
    itl_p50_ms: Median of the requests' mean times between tokens.
    itl_p99_ms: 99th percentile of that. Stalls show only in requests.chunk_gaps_ms.
    latency_p50_ms: Median time from a request's start to its last token.
    latency_p99_ms: 99th percentile of that.
  - &service
    goodput_tokens_per_s: >-
      tokens_per_s, counting only requests within both of the run's SLO limits. NULL without any.
    slo_attainment_pct: >-
      The part of a tenant's measured requests that succeeded within both limits. Of a point: its
      worst tenant's.
