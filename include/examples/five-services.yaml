# Five services on one GPU: cotenant render mig --conf include/examples/five-services.yaml
services:
  - {name: assistant, model: Qwen/Qwen3-8B-FP8, rate: 2, input_tokens: 512, output_tokens: 256, slo_ttft_ms: 500, slo_itl_ms: 40}
  - {name: router, model: Qwen/Qwen2.5-0.5B-Instruct, rate: 5, input_tokens: 256, output_tokens: 16, slo_ttft_ms: 150}
  - {name: embedder, model: BAAI/bge-large-en-v1.5, rate: 10, inputs: 8, slo_latency_ms: 200}
  - {name: reranker, model: BAAI/bge-reranker-v2-m3, rate: 2, inputs: 20, slo_latency_ms: 400}
  - {name: speech, model: openai/whisper-large-v3-turbo, rate: 0.5, audio_s: 20, slo_latency_ms: 2000}
