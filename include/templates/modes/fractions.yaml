description: KAI Scheduler with GPU Fractioning, which caps memory and can run tenants under MPS.
device_kind: gpu
compute_share: bookkeeping
memory_share: ceiling

options:
  compute_mode:
    description: Whether tenants run side by side, or take turns.
    choices: [sm-sharing, time-slicing]
    default: sm-sharing
  caps_sms:
    description: The cluster has NVIDIA's forks, which also cap SMs. The release does not.
    default: false
    caps_compute: true

stack:
  kai_queue: default-queue

requires:
  - that: "{{ 0.01 <= tenant.share < 1 }}"
    otherwise: "a KAI fraction is from 0.01 to under 1, not {{ tenant.share }}"
  - that: "{{ options.compute_mode == 'sm-sharing' or not options.caps_sms }}"
    otherwise: SMs can be capped only under sm-sharing

installed:
  - object: "scheduling.run.ai/v2/queues/{{ stack.kai_queue }}"
    fix: install KAI Scheduler in its NvFractions mode, or give a queue as kai_queue in the site's `stack`
  - condition: gpu-fractioning.nvidia.com/Ready
    fix: install GPU Fractioning, which needs driver 615, toolkit 1.20.1 and containerd 2 with NRI

node:
  plugin: nvidia
  plugin_config: whole
  labels:
    nvidia.com/gpu.sharing-strategy: ["", none]
  advertises:
    nvidia.com/gpu: "{{ site.devices | length }}"

grant:
  memory_limit_mib: "{{ device.memory_mib * tenant.percent // 100 }}"
  memory_seen_mib: "{{ none if options.caps_sms else device.memory_mib * tenant.percent // 100 }}"
  memory_limit_covers: "{{ 'process' if options.caps_sms else 'container' }}"
  thread_pct: "{{ tenant.percent if options.caps_sms else none }}"
pod:
  metadata:
    labels:
      kai.scheduler/queue: "{{ stack.kai_queue }}"
    annotations:
      gpu-fraction: "{{ (tenant.percent / 100) | string }}"
      nvidia.com/container.main.gpu-compute.mode: "{{ options.compute_mode }}"
  spec:
    schedulerName: kai-scheduler
    runtimeClassName: "{{ site.runtime_class }}"
    # GPU Fractioning asks for pods that are not root.
    securityContext: {runAsUser: 1000, runAsGroup: 1000}
container:
  # For images that know no such user.
  workingDir: /tmp
  env:
    - {name: HOME, value: /tmp}
    - {name: USER, value: tenant}

evidence:
  - {check: mps_client, when: "{{ options.compute_mode == 'sm-sharing' }}"}
  # Under time-slicing, MPS only accounts for memory, and each tenant has an ordinary context.
  - {check: no_mps_in_nvml, when: "{{ options.compute_mode == 'time-slicing' }}"}
