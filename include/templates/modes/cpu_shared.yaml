description: Tenants contend for all the cores, with no limit.
device_kind: cpu
gpu_cousin: time-slicing
compute_share: bookkeeping
memory_share: bookkeeping

grant:
  cores: "{{ device.cores }}"
launcher: [taskset, --cpu-list, "{{ grant.cores | join(',') }}"]

evidence:
  - check: running
  - check: alone
  - {check: cores, expect: "{{ grant.cores }}"}
  - {check: cpu_limit, expect: null}
  - {check: memory_limit, expect: null}
