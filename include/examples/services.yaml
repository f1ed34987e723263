# Three unlike services that share one device. Two CPU cores can serve these loads.
- name: chat
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  output_tokens: 8
  slo_ttft_ms: 5000
- name: search
  model: sentence-transformers/all-MiniLM-L6-v2
  rate: 2
  slo_latency_ms: 1000
- name: ranker
  model: cross-encoder/ms-marco-MiniLM-L6-v2
  rate: 1
  inputs: 2
  slo_latency_ms: 3000
