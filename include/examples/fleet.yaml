# Three unlike services for the DAG size_fleet. Two CPU cores can serve these loads.
- name: chat
  model: smollm2-135m
  input_tokens: 16
  output_tokens: 8
  rate: 0.5
  slo_ttft_ms: 3000
  slo_percentile: 90
- name: search
  model: sentence-transformers/all-MiniLM-L6-v2
  input_tokens: 32
  rate: 4
  slo_latency_ms: 500
  slo_percentile: 90
- name: ranker
  model: cross-encoder/ms-marco-MiniLM-L6-v2
  input_tokens: 32
  inputs: 2
  rate: 2
  slo_latency_ms: 1000
  slo_percentile: 90
