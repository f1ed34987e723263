description: llama.cpp's server, with a GGUF file.
runtime:
  image: ghcr.io/ggml-org/llama.cpp:server-b9282
  program: /app/llama-server
device_kinds: [cpu]
port: 8000
prefix_caching: false
version_args: [--version]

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
  - --threads
  - "{{ grant.threads }}"
  # A slot for each request in flight, so that the device's total KV cache is the same in every mode.
  - --parallel
  - "{{ tenant.max_concurrency }}"
  - --ctx-size
  - "{{ tenant.max_concurrency * request_tokens }}"
  - --no-cache-prompt
  - --cache-ram
  - "0"
  - --metrics
  - --no-ui
  - --offline

env:
  # The BLAS library keeps a thread pool of its own.
  OMP_NUM_THREADS: "{{ grant.threads }}"
