description: An imaginary node with two A100s, for printing manifests. Copy it to describe your own.
namespace: cotenant
node: example-gpu-node
devices:
  - {name: gpu0, card: a100-40gb, uuid: GPU-00000000-0000-0000-0000-000000000000}
  - {name: gpu1, card: a100-40gb, uuid: GPU-11111111-1111-1111-1111-111111111111}

may_change: [plugin, plugin_config, mig_layout]
plugin_configs: {time-slicing-2: time-slicing-2, mps-2: mps-2}

hub:
  cache: {claim: model-cache}
  token_secret: hub-token
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}

# llama.cpp reads a GGUF file, which it cannot make from the hub's copy. The other engines
# ignore this entry, and get the model from the hub.
host_paths: [/srv/models]
models:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    model: /srv/models/smollm2-135m/model.gguf
    tokenizer: /srv/models/smollm2-135m
