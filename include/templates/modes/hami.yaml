description: HAMi's library caps each tenant's memory and, with core_limit, its kernel time.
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
  hami_webhook: hami-webhook

installed:
  - object: "admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{{ stack.hami_webhook }}"
    fix: install HAMi's chart, or give its webhook's name as hami_webhook in the site's `stack`

node:
  plugin: hami
  annotations: [hami.io/node-nvidia-register]
  advertises_at_least:
    # More than the stock plugin would, so that its count is not taken for HAMi's.
    nvidia.com/gpu: "{{ site.devices | length * [params.tenants, 2] | max }}"

grant:
  pinned: true
  memory_limit_mib: "{{ tenant.memory_mib }}"
  memory_seen_mib: "{{ tenant.memory_mib }}"
  compute_limit_pct: "{{ tenant.percent if options.core_limit and tenant.percent < 100 else none }}"
pod:
  metadata:
    annotations:
      nvidia.com/use-gpuuuid: "{{ device.uuid }}"
  spec: {runtimeClassName: "{{ site.runtime_class }}"}
container:
  resources:
    limits:
      nvidia.com/gpu: 1
      nvidia.com/gpumem: "{{ grant.memory_limit_mib }}"
      nvidia.com/gpucores: "{{ grant.compute_limit_pct }}"
  env:
    # By default, HAMi throttles a tenant only while another competes with it.
    - name: GPU_CORE_UTILIZATION_POLICY
      value: "{{ 'force' if grant.compute_limit_pct else 'disable' }}"

evidence:
  - check: hami_library
  - {check: compute_cap, when: "{{ grant.compute_limit_pct is not none }}"}
