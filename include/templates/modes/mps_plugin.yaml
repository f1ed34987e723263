description: MPS as NVIDIA's device plugin runs it, in equal parts.
device_kind: gpu
compute_share: ceiling
memory_share: ceiling
shares: equal_parts

stack:
  # nvidia.com/gpu.shared where the plugin has `renameByDefault`.
  shared_resource: nvidia.com/gpu

installed:
  - label: nvidia.com/gpu.sharing-strategy
    fix: >-
      the plugin's MPS daemon starts only where GPU feature discovery runs, so set gfd.enabled=true
      in the chart of NVIDIA's device plugin or GPU Operator

requires:
  - that: >-
      {{ tenant.share == tenants[0].share and tenant.share <= 0.5
      and (1 / tenant.share - (1 / tenant.share) | round) | abs < 0.05 }}
    otherwise: >-
      the plugin divides a GPU in equal parts, so all shares must be the same one of 1/2, 1/3 and
      so on, not {{ tenants | map(attribute='share') | map('round', 3) | join(', ') }}

node:
  plugin: nvidia
  plugin_config: "mps-{{ (1 / tenant.share) | round | int }}"
  labels:
    nvidia.com/gpu.sharing-strategy: [mps]
  advertises:
    "{{ stack.shared_resource }}": "{{ site.devices | length * (1 / tenant.share) | round | int }}"

grant:
  memory_limit_mib: "{{ device.memory_mib // (1 / tenant.share) | round | int }}"
  memory_limit_covers: process
  thread_pct: "{{ 100 // (1 / tenant.share) | round | int }}"
pod:
  spec: {runtimeClassName: "{{ site.runtime_class }}"}
container:
  resources:
    limits:
      "{{ stack.shared_resource }}": 1

evidence:
  - check: mps_client
