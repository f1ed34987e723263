description: Hugging Face's `transformers serve`, for speech to text on a CPU.
# No published image has its packages. The embedded site names its own Python in place of this.
runtime:
  image: python:3.12-slim
  program: python3
device_kinds: [cpu]
kinds: [transcription]
port: 8000
prefix_caching: false
reads_gguf: false
version_args: [-c, "from importlib.metadata import version; print(version('transformers'))"]
version_pattern: '^\d\S+$'
# It imports PyTorch and compiles its audio functions as it starts.
min_startup_limit_s: 300

requires:
  - that: "{{ 'transformers' in site.runtimes or workload.image is not none }}"
    otherwise: >-
      the site {{ site.name }} needs `transformers` under `runtimes`, with an image that has
      transformers[serving] 5.17, librosa and python-multipart. `cotenant up` adds it to the embedded site
  - that: "{{ not workload.args }}"
    otherwise: "it takes no flags, so remove the `args` of {{ workload.name }}"
  # A longer clip would count in full toward the real-time factor.
  - that: "{{ params.audio_s <= 30 }}"
    otherwise: "it transcribes only the first 30 s of a clip, and audio_s is {{ params.audio_s }}"
  - that: "{{ not grant.memory_limit_mib or grant.memory_limit_mib >= 2 * workload.weights_mib + 800 }}"
    otherwise: >-
      a share of {{ tenant.share }} is {{ grant.memory_limit_mib }} MiB, but it needs
      {{ 2 * workload.weights_mib }} MiB for the weights in 32 bits and 800 MiB for PyTorch

args:
  - -c
  # The server has no flag for a model's name: it loads whichever a request names. This gives every
  # request the one model, and compiles librosa's functions before the first.
  - |
    import sys
    import librosa.core.audio
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelManager
    model, revision, port = sys.argv[1:]
    ModelManager.process_model_name = staticmethod(lambda name: f"{model}@{revision}")
    Serve(model, device="cpu", dtype="float32", host="0.0.0.0", port=int(port))
  - "{{ model }}"
  - "{{ revision or 'main' }}"
  - "{{ port }}"

env:
  OMP_NUM_THREADS: "{{ grant.threads }}"
  MKL_NUM_THREADS: "{{ grant.threads }}"
  # Numba cannot load librosa without a folder to write to.
  NUMBA_CACHE_DIR: /tmp/numba
