description: llama.cpp's server, with a GGUF file.
runtime:
  image: ghcr.io/ggml-org/llama.cpp:server-b9282
  program: /app/llama-server
# The full image, because the server image lacks the python3 that takes a GPU's evidence.
gpu_image: ghcr.io/ggml-org/llama.cpp:full-cuda-b9879
device_kinds: [cpu, gpu]
kinds: [chat, embedding, rerank]
port: 8000
prefix_caching: as_param
version_args: [--version]
version_pattern: '^version: \S.*$'
# The GPU image is a CUDA 12 build.
min_driver: 525

requires:
  - that: "{{ model.startswith('/') }}"
    otherwise: >-
      it needs the path of a GGUF file, not {{ model }}; give one in the workload, or under the
      site's `models` with the same revision
  - that: "{{ tenant.max_concurrency <= 256 }}"
    otherwise: "it serves at most 256 requests at once, not {{ tenant.max_concurrency }}"

args:
  - --model
  - "{{ model }}"
  - --alias
  - "{{ workload.name }}"
  - --host
  - 0.0.0.0
  - --port
  - "{{ port }}"
  # Without a named device, llama.cpp serves from the CPU when CUDA fails to start.
  - "{{ ['--device', 'CUDA0', '--n-gpu-layers', 999] if device.kind == 'gpu' else ['--threads', grant.threads] }}"
  # A slot for each request in flight, so that the device's total KV cache is the same in every mode.
  # An encoder has no such cache. Each of its inputs takes a slot, with room to spare.
  - --parallel
  - >-
    {{ tenant.max_concurrency if workload.kind == 'chat' or workload.kv_bytes_per_token
       else [tenant.max_concurrency * params.inputs, 256] | min }}
  - --ctx-size
  - >-
    {{ serving.kv_cache_tokens or tenant.max_concurrency * serving.context_tokens
       if workload.kind == 'chat' or workload.kv_bytes_per_token
       else ([tenant.max_concurrency * params.inputs, 256] | min)
            * ([2 * serving.context_tokens, 512] | max) }}
  # An embedding model's pooling is in its GGUF file.
  - "{{ {'embedding': '--embeddings', 'rerank': '--reranking'}.get(workload.kind) }}"
  # An encoder refuses an input that is longer than one step. 512 is llama.cpp's own step.
  - >-
    {{ [] if workload.kind == 'chat' else
       ['--batch-size', [2 * serving.context_tokens, 512] | max,
        '--ubatch-size', [2 * serving.context_tokens, 512] | max] }}
  - "{{ none if serving.prefix_caching else '--no-cache-prompt' }}"
  # With prefix caching, each slot reuses the start of its last prompt, and takes no more memory.
  - --cache-ram
  - "0"
  - --metrics
  - --no-webui
  - --offline

pinned:
  # Left on, it changes whatever the command leaves unset until the model fits the free memory.
  --fit: "off"

env:
  # The BLAS library keeps a thread pool of its own.
  OMP_NUM_THREADS: "{{ grant.threads or none }}"
  # Build 6800 has no flag for this.
  LLAMA_ARG_CACHE_PROMPT: "{{ 1 if serving.prefix_caching else none }}"
  GGML_CUDA_DISABLE_GRAPHS: "{{ 1 if params.execution == 'eager' else none }}"

# For builds that are older than --no-cache-prompt. It is left out with prefix caching.
request: {cache_prompt: false}

metrics:
  path: /props
  kv_cache_tokens: [total_slots * default_generation_settings.n_ctx]
