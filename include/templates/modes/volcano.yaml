description: Volcano's vGPU, in which HAMi's library caps memory and, with core_limit, kernel time.
device_kind: gpu
compute_share: bookkeeping
memory_share: ceiling

options:
  core_limit:
    description: >-
      Limit each tenant's kernel time to its share. HAMi's library lets CUDA graphs past that limit,
      so it needs eager execution.
    default: false
    caps_compute: true

stack:
  volcano_queue: default

installed:
  - object: "scheduling.volcano.sh/v1beta1/queues/{{ stack.volcano_queue }}"
    fix: install Volcano 1.16 or later, with deviceshare.VGPUEnable, and its vGPU device plugin

node:
  plugin: volcano
  advertises_at_least:
    volcano.sh/vgpu-number: "{{ site.devices | length * params.tenants }}"
    # It stays at 0 where the plugin's unit of memory is too small for the node.
    volcano.sh/vgpu-memory: 1

grant:
  pinned: true
  memory_limit_mib: &memory "{{ tenant.memory_mib }}"
  memory_seen_mib: *memory
  compute_limit_pct: "{{ tenant.percent if options.core_limit and tenant.percent < 100 else none }}"
pod:
  metadata:
    annotations:
      scheduling.volcano.sh/queue-name: "{{ stack.volcano_queue }}"
      volcano.sh/vgpu-mode: hami-core
      volcano.sh/vgpu-use-gpuuuid: "{{ device.uuid }}"
  spec: {schedulerName: volcano, runtimeClassName: "{{ site.runtime_class }}"}
container:
  resources:
    limits:
      volcano.sh/vgpu-number: 1
      # In MiB. A run converts it into the plugin's units once the node advertises them.
      volcano.sh/vgpu-memory: *memory
      volcano.sh/vgpu-cores: "{{ grant.compute_limit_pct }}"
  env:
    - name: GPU_CORE_UTILIZATION_POLICY
      value: "{{ 'force' if grant.compute_limit_pct else 'disable' }}"

evidence:
  - check: hami_library
  - {check: compute_cap, when: "{{ grant.compute_limit_pct is not none }}"}
