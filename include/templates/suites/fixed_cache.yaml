# Parameters from the HAMi Authors' "Performance and fault isolation of sharing methods" (CC BY 4.0).
description: The HAMi study's fixed-cache suite, with 6 GiB of KV cache for each tenant.
model: qwen3-4b
engine: dynamo
gpus: 2
input_tokens: 2048
output_tokens: 256
concurrency: [8]
trials: 3
request_counts: {per_slot: 10, at_least: 40, warmup_per_slot: 2, warmup_at_most: 16}
# Only a limit: the counts end a point.
duration_s: 1800
force_output_length: false
kv_cache: 6144
prefix_caching: false
context_tokens: 4096
max_sequences: 32
# The study states no limit on a step's tokens, so the engine chooses one by the memory that it
# sees. On the study's A100 that is 2048 in every mode; on a card where it is not, it is pinned.
engine_tuning: automatic

executions: [graph, eager]
arms:
  - {mode: exclusive}
  - {mode: native_pair, memory_use: 0.9}
  - {mode: hami, name: hami, core_limit: true}
  - {mode: hami, name: hami_unlimited, core_limit: false}
  - {mode: mps, limits: false, memory_use: 0.9}

published:
  source: the HAMi study, November 2026
  versions: {gpu_product: A100-SXM4-40GB, gpu_driver: 615.71.10, engine: 0.31.0, aiperf: 0.13.0}
  always_differs:
    - the tenants start each point together, where the study had no barrier
    - tokens are counted by the server, not by AIPerf's tokenizer
    - each request opens a connection of its own
    - times are taken where the kernel sends and receives, so they lack the load generator's own delay
    - the load pod runs on another node where it can, not on the GPU's
    - the versions of the sharing stacks are not compared (HAMi 2.10.0, KAI 0.18.6)
    - the study does not state its memory setting under HAMi, or whether MPS had limits
