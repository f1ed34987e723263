description: Each tenant has a MIG instance, the largest that fits in its share.
device_kind: gpu
compute_share: ceiling
memory_share: ceiling
shares: mig_profiles

options:
  attach:
    description: >-
      Name each tenant's instance by UUID, which keeps them on one GPU and needs no plugin, or ask
      NVIDIA's device plugin for one.
    choices: [uuid, plugin]
    default: uuid
  strategy:
    description: The MIG strategy that the cluster's device plugin runs with.
    choices: [mixed, single]
    default: mixed

stack:
  # How many of the node's GPUs a layout partitions, where that is not all.
  mig_gpus: all

installed:
  - when: "{{ options.attach == 'plugin' }}"
    label: nvidia.com/mig.strategy
    equals: "{{ options.strategy }}"
    fix: "set the GPU Operator's mig.strategy to {{ options.strategy }}, or set the param strategy"

requires:
  - that: "{{ device.mig_profiles | length > 0 }}"
    otherwise: the site's GPUs have no MIG profiles
  - that: "{{ tenant.mig is not none }}"
    otherwise: >-
      a share of {{ tenant.share | round(3) }} is less than the smallest profile,
      {{ (device.mig_profiles | min(attribute='memory_mib')).name }}
  - that: "{{ options.strategy == 'mixed' or tenant.mig == tenants[0].mig }}"
    otherwise: under the single strategy, all tenants need the same profile

node:
  plugin: "{{ 'nvidia' if options.attach == 'plugin' else none }}"
  plugin_config: whole
  mig_profiles: "{{ tenants | map(attribute='mig.name') | list }}"
  labels:
    nvidia.com/gpu.sharing-strategy:
      ["", none, "{{ 'time-slicing' if options.attach == 'uuid' else none }}"]
  advertises:
    nvidia.com/gpu: >-
      {{ site.devices | length * tenant.mig.per_gpu
      if options.attach == 'plugin' and options.strategy == 'single' else none }}
  advertises_at_least:
    "nvidia.com/mig-{{ tenant.mig.name }}": >-
      {{ (stack.mig_gpus | int or site.devices | length)
      * tenants | selectattr('mig', 'equalto', tenant.mig) | list | length
      if options.attach == 'plugin' and options.strategy == 'mixed' else none }}

grant:
  memory_limit_mib: "{{ tenant.mig.memory_mib }}"
  memory_seen_mib: "{{ tenant.mig.memory_mib }}"
  memory_limit_covers: instance
  sms: "{{ tenant.mig.sms }}"
pod:
  spec: {runtimeClassName: "{{ site.runtime_class }}"}
container:
  resources:
    limits:
      "nvidia.com/{{ 'mig-' + tenant.mig.name if options.strategy == 'mixed' else 'gpu' }}": >-
        {{ 1 if options.attach == 'plugin' else none }}
  env:
    # The run puts in the instance's UUID once the layout is in place.
    - >-
      {{ {'name': 'NVIDIA_VISIBLE_DEVICES', 'value': 'MIG-of-this-tenant'}
      if options.attach == 'uuid' else none }}

# Without these, NVML hides the instances and their parent's memory.
collector:
  securityContext:
    capabilities: {add: [SYS_ADMIN]}
  env:
    - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}

evidence:
  - check: mig_instance
