# The flags that a run's plan decides, for each kind of server. A workload's `args` and `env`, and a
# site's `env`, may not contradict them. An engine is of a kind if its command has the flag under
# that kind's `sign`, so your own copies of an engine are covered too.
#
# names     every spelling of one flag; `--no-` forms, underscores and `=` are understood
# env       the variables that do the same
# sets      what the flag sets, which says who decides it; `workload` leaves it to the workload
# when      a condition; if it is false, the flag is not checked
# accepts   the values that agree with the plan, besides the plan's own
# refuses   for a flag of many settings, a pattern for the only values that contradict the plan
# at_most   the highest value that is allowed; a lower one replaces the plan's

vllm:
  sign: --gpu-memory-utilization
  shares_kv_cache: true
  abbreviates: true
  flags:
    - {names: [--gpu-memory-utilization], sets: memory}
    - {names: [--kv-cache-memory-bytes], sets: kv_cache}
    - {names: [--num-gpu-blocks-override], sets: kv_cache}
    - {names: [--max-model-len], sets: context}
    - {names: [--max-num-seqs], sets: sequences}
    - {names: [--enable-prefix-caching], sets: prefix_caching}
    - {names: [--enforce-eager], sets: execution}
    - names: [--compilation-config, -cc]
      sets: execution
      when: &graph "{{ params.execution == 'graph' }}"
      refuses: '(?i)cudagraph.mode\W+(none|0)'
    - {names: [--optimization-level, -O], sets: execution, when: *graph, refuses: '^0$'}
    - {names: [-O0], sets: execution, when: *graph}
    - {names: [--model], sets: model}
    - {names: [--revision], sets: model, when: &pinned "{{ revision is not none }}"}
    - {names: [--tokenizer], sets: model, when: &own_tokenizer "{{ tokenizer != model }}"}
    - {names: [--runner], sets: kind, when: "{{ workload.kind not in ['embedding', 'rerank'] }}", accepts: auto|generate}
    - {names: [--convert], sets: workload}
    - {names: [--hf-overrides], sets: workload}
    - {names: [--tensor-parallel-size, -tp], sets: gpus, accepts: "1"}
    - {names: [--pipeline-parallel-size, -pp], sets: gpus, accepts: "1"}
    - {names: [--data-parallel-size, -dp], env: [VLLM_DP_SIZE], sets: gpus, accepts: "1"}
    - {names: [--config], sets: unreadable}
    - {names: [--max-num-batched-tokens], sets: workload}
    - {names: [--enable-chunked-prefill], sets: workload}
    - {names: [--dtype], sets: workload}
    - {names: [--kv-cache-dtype], sets: workload}
    - {names: [--block-size], sets: workload}

sglang:
  sign: --mem-fraction-static
  shares_kv_cache: true
  abbreviates: true
  flags:
    - {names: [--mem-fraction-static], sets: memory}
    - {names: [--max-total-tokens], sets: kv_cache}
    - {names: [--context-length], sets: context}
    - {names: [--max-running-requests], sets: sequences}
    - {names: [--disable-radix-cache], sets: prefix_caching}
    - names: [--enable-hierarchical-cache]
      sets: prefix_caching
      when: "{{ not serving.prefix_caching }}"
    - {names: [--disable-cuda-graph], sets: execution, when: *graph}
    - {names: [--disable-decode-cuda-graph], sets: execution}
    - {names: [--disable-prefill-cuda-graph], sets: execution}
    - {names: [--model-path, --model], sets: model}
    - {names: [--revision], sets: model, when: *pinned}
    - {names: [--tokenizer-path], sets: model, when: *own_tokenizer}
    - {names: [--tensor-parallel-size, --tp-size], sets: gpus, accepts: "1"}
    - {names: [--pipeline-parallel-size, --pp-size], sets: gpus, accepts: "1"}
    - {names: [--data-parallel-size, --dp-size], sets: gpus, accepts: "1"}
    - {names: [--config], sets: unreadable}
    - {names: [--chunked-prefill-size], sets: workload}
    - {names: [--cuda-graph-max-bs-decode], sets: workload}
    - {names: [--dtype], sets: workload}
    - {names: [--kv-cache-dtype], sets: workload}
    - {names: [--page-size], sets: workload}

llamacpp:
  sign: --ctx-size
  flags:
    - {names: [--ctx-size, -c], env: [LLAMA_ARG_CTX_SIZE], sets: kv_cache}
    - {names: [--parallel, -np], env: [LLAMA_ARG_N_PARALLEL], sets: sequences}
    - {names: [--cache-prompt], env: [LLAMA_ARG_CACHE_PROMPT], sets: prefix_caching}
    - {names: [--cache-ram, -cram], env: [LLAMA_ARG_CACHE_RAM], sets: no_prompt_cache}
    - {names: [--cache-reuse], env: [LLAMA_ARG_CACHE_REUSE], sets: no_prompt_cache, accepts: "0"}
    - names: [--threads, -t]
      env: [LLAMA_ARG_THREADS]
      sets: cores
      when: &cpu "{{ device.kind == 'cpu' }}"
      at_most: "{{ grant.threads }}"
    - {names: [--threads-batch, -tb], sets: cores, when: *cpu, at_most: "{{ grant.threads }}"}
    - {env: [OMP_NUM_THREADS], sets: cores, when: *cpu, at_most: "{{ grant.threads }}"}
    - {names: [--cpu-mask, -C, --cpu-mask-batch, -Cb], sets: cores, when: *cpu}
    - {names: [--cpu-range, -Cr, --cpu-range-batch, -Crb], sets: cores, when: *cpu}
    - {names: [--device, -dev], env: [LLAMA_ARG_DEVICE], sets: device, when: &gpu "{{ device.kind == 'gpu' }}"}
    - names: [--n-gpu-layers, --gpu-layers, -ngl]
      env: [LLAMA_ARG_N_GPU_LAYERS]
      sets: device
      when: *gpu
      accepts: 'all|99|[1-9]\d\d+'
    - {env: [GGML_CUDA_DISABLE_GRAPHS], sets: execution, when: *graph, refuses: ""}
    - {names: [--model, -m], env: [LLAMA_ARG_MODEL], sets: model}
    - {names: [--model-url, -mu], env: [LLAMA_ARG_MODEL_URL], sets: model}
    - {names: [--hf-repo, -hf, -hfr], env: [LLAMA_ARG_HF_REPO], sets: model}
    - {names: [--docker-repo, -dr], env: [LLAMA_ARG_DOCKER_REPO], sets: model}
    # --reranking turns --embeddings on, so a reranker may have both.
    - {names: [--embeddings, --embedding], env: [LLAMA_ARG_EMBEDDINGS], sets: kind, when: "{{ workload.kind == 'embedding' }}"}
    - {names: [--reranking, --rerank], env: [LLAMA_ARG_RERANKING], sets: kind, when: "{{ workload.kind != 'chat' }}"}
    - {names: [--batch-size, -b], env: [LLAMA_ARG_BATCH], sets: workload}
    - {names: [--ubatch-size, -ub], env: [LLAMA_ARG_UBATCH], sets: workload}
    - {names: [--alias, -a], env: [LLAMA_ARG_ALIAS], sets: engine}
    - {names: [--host], env: [LLAMA_ARG_HOST], sets: engine}
    - {names: [--port], env: [LLAMA_ARG_PORT], sets: engine}
    - {names: [--models-preset], env: [LLAMA_ARG_MODELS_PRESET], sets: unreadable}
    - {names: [--fit, -fit], env: [LLAMA_ARG_FIT], sets: workload}
    - {names: [--webui, --ui], sets: workload}
    - {names: [--cache-type-k, -ctk], env: [LLAMA_ARG_CACHE_TYPE_K], sets: workload}
    - {names: [--cache-type-v, -ctv], env: [LLAMA_ARG_CACHE_TYPE_V], sets: workload}
