description: An imaginary node, for printing manifests. Copy it to describe your own.
kubernetes_conn_id: kubernetes_example
namespace: cotenant
node: example-node
devices:
  - {name: cpu, kind: cpu, cores: [0, 1, 2, 3, 4, 5, 6, 7], memory_mib: 16384}
load_cores: [8, 9]
host_paths: [/srv/models]
models:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    model: /srv/models/smollm2-135m/model.gguf
    tokenizer: /srv/models/smollm2-135m
