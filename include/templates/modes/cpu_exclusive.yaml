description: One tenant has all the cores.
device_kind: cpu
gpu_cousin: exclusive
single_tenant: true
compute_share: whole
memory_share: whole

requires:
  - that: "{{ tenant.share == 1 }}"
    otherwise: "its one tenant has the whole device, so share must be 1, not {{ tenant.share }}"

grant:
  cores: "{{ device.cores }}"
launcher: [taskset, --cpu-list, "{{ grant.cores | join(',') }}"]

evidence:
  - check: running
  - check: alone
  - {check: cores, expect: "{{ grant.cores }}"}
  - {check: cpu_limit, expect: null}
  - {check: memory_limit, expect: null}
