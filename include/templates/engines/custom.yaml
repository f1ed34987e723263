description: Any OpenAI-compatible server, started by the workload's own command with no flag added.
# The workload's `image` and `command` take the place of both.
runtime: {image: from-the-workload, program: from-the-workload}
device_kinds: [cpu, gpu]
kinds: [chat, embedding, rerank, transcription]
port: 8000
prefix_caching: false

requires:
  - that: "{{ workload.image is not none and workload.command | length > 0 }}"
    otherwise: "the workload {{ workload.name }} needs an `image` and a `command`"
  - that: "{{ workload.port is not none }}"
    otherwise: "the workload {{ workload.name }} needs the `port` on which its server listens"

args: []
