description: MPS v3, with a namespace for each tenant, under a daemon that the run starts and stops.
device_kind: gpu
compute_share: ceiling
memory_share: ceiling
needs: [mps]

options:
  partition:
    description: Cap each tenant's part of all the SMs (shared), or give it SMs of its own (static).
    choices: [shared, static]
    default: shared

installed:
  - label: nvidia.com/cuda.driver-version.major
    at_least: 615
    # Only GPU feature discovery writes it. Under an older driver, the daemon does not start.
    may_be_unset: true
    fix: MPS v3 needs a driver of release 615 or later

requires:
  - that: "{{ options.partition == 'shared' or device.sms_per_chunk is not none }}"
    otherwise: static partitions need the device's `sms_per_chunk` in the site
  - that: "{{ options.partition == 'shared' or tenant.share * device.sms >= device.sms_per_chunk }}"
    otherwise: >-
      a share of {{ tenant.share | round(3) }} is less than one chunk of
      {{ device.sms_per_chunk }} SMs

node:
  plugin_config: whole
  labels:
    nvidia.com/gpu.sharing-strategy: ["", none, time-slicing]
mps_daemon: {version: 3}

grant:
  pinned: true
  memory_limit_mib: "{{ tenant.memory_mib }}"
  memory_limit_covers: process
  thread_pct: "{{ tenant.percent if options.partition == 'shared' else none }}"
  sm_chunks: >-
    {{ (tenant.share * device.sms / device.sms_per_chunk + 0.000001) | int
    if options.partition == 'static' else none }}
pod:
  spec: {runtimeClassName: "{{ site.runtime_class }}", hostIPC: true}
container:
  env:
    - {name: NVIDIA_VISIBLE_DEVICES, value: "{{ device.uuid }}"}

evidence:
  - check: mps_client
  - {check: own_partition, when: "{{ options.partition == 'static' }}"}
