description: Legacy MPS, under a control daemon that the run starts and stops.
device_kind: gpu
compute_share: ceiling
memory_share: ceiling
needs: [mps]

options:
  limits:
    description: Limit each client's SMs and memory to its share.
    default: true
    caps_compute: true

node:
  plugin_config: whole
  labels:
    nvidia.com/gpu.sharing-strategy: ["", none, time-slicing]
mps_daemon: {version: 2}

grant:
  pinned: true
  memory_limit_mib: "{{ tenant.memory_mib if options.limits else none }}"
  memory_limit_covers: process
  thread_pct: "{{ tenant.percent if options.limits else none }}"
pod:
  spec: {runtimeClassName: "{{ site.runtime_class }}", hostIPC: true}
container:
  env:
    - {name: NVIDIA_VISIBLE_DEVICES, value: "{{ device.uuid }}"}
    - >-
      {{ {'name': 'CUDA_MPS_ACTIVE_THREAD_PERCENTAGE', 'value': grant.thread_pct | string}
      if options.limits else none }}
    # Device 0 is the only one that it sees. Naming any other would void the limit.
    - >-
      {{ {'name': 'CUDA_MPS_PINNED_DEVICE_MEM_LIMIT', 'value': '0=%dM' % grant.memory_limit_mib}
      if options.limits else none }}

evidence:
  - check: mps_client
