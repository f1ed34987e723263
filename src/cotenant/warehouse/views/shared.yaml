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
    device_kind: gpu or cpu. A CPU result says nothing about a GPU.
  - &figures
    requests: Successful measured requests.
    failed_requests: Measured requests that failed. They count toward no latency or throughput.
    input_tokens: Prompt tokens of the successful requests, as the server counted them.
    output_tokens: Output tokens of the successful requests.
    cached_tokens: Prompt tokens that the server read from its prefix cache.
    window_tokens: Output tokens that arrived inside the common window.
    tokens_per_s: >-
      Output tokens that arrived inside the common window, per second. This is the throughput to
      use.
    tokens_per_s_summed: >-
      The sum of each tenant's tokens per second over its own whole phase, as AIPerf's summaries
      give it. Never compare it with another kind of throughput.
    tokens_per_s_span: >-
      All output tokens, divided by the time from the first start to the last finish. Never compare
      it with another kind of throughput.
    ttft_p50_ms: Median time to first token, over the pooled successful requests.
    ttft_p99_ms: >-
      99th percentile of the time to first token. With under 100 requests it is close to the
      maximum.
    itl_p50_ms: Median of the requests' mean times between tokens.
    itl_p99_ms: >-
      99th percentile of the requests' mean times between tokens. Single stalls show only in
      requests.chunk_gaps_ms.
    latency_p50_ms: Median time from a request's start to its last token.
    latency_p99_ms: 99th percentile of the time from a request's start to its last token.
  - &service
    goodput_tokens_per_s: >-
      tokens_per_s, counting only requests within the limits of the SLO. NULL without an SLO.
    slo_attainment_pct: >-
      The percentage of a tenant's measured requests that succeeded within its SLO's limits. A point
      has its worst tenant's value.
  - &work_rates
    requests_per_s: Successful requests that were done inside the common window, per second.
    inputs_per_s: Texts embedded or passages ranked by those requests, per second.
    real_time_factor: >-
      Transcription requests' latency divided by the length of their audio. Under 1 is faster than
      real time.
    steps_per_s: Steps that a batch job reported inside the common window, per second.
