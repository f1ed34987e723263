description: Each tenant has a CPU and a memory limit, and may run on any core.
device_kind: cpu
gpu_cousin: HAMi
compute_share: ceiling
memory_share: ceiling
needs: [limits]

requires:
  - that: "{{ tenant.share * device.cores | length >= 0.05 }}"
    otherwise: "a share of {{ tenant.share }} is less than the smallest quota, 0.05 cores"
  - that: "{{ tenant.share * device.memory_mib >= workload.weights_mib }}"
    otherwise: >-
      a share of {{ tenant.share }} is {{ (tenant.share * device.memory_mib) | int }} MiB,
      but the weights alone take {{ workload.weights_mib }} MiB

grant:
  cores: "{{ device.cores }}"
  # In whole thousandths of a core, as Kubernetes counts.
  cpu_limit_cores: "{{ (tenant.share * device.cores | length * 1000 + 0.000001) | int / 1000 }}"
  memory_limit_mib: "{{ (tenant.share * device.memory_mib) | int }}"
launcher: [taskset, --cpu-list, "{{ grant.cores | join(',') }}"]
container:
  resources:
    limits:
      cpu: "{{ (grant.cpu_limit_cores * 1000) | round | int }}m"
      memory: "{{ grant.memory_limit_mib }}Mi"

evidence:
  - check: running
  - check: alone
  - {check: cores, expect: "{{ grant.cores }}"}
  - {check: cpu_limit, expect: "{{ grant.cpu_limit_cores }}"}
  - {check: memory_limit, expect: "{{ grant.memory_limit_mib }}"}
