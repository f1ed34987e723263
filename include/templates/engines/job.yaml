description: Runs a batch workload's own command, such as a training job, and counts its steps.
runtime:
  image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
  program: python3
device_kinds: [cpu, gpu]
kinds: [batch]
# An unusual port, which leaves the usual ones to the job.
port: 8711
prefix_caching: false
wraps_command: true
# The image is a CUDA 12 build.
min_driver: 525

requires:
  - that: "{{ workload.command | length > 0 }}"
    otherwise: "the workload {{ workload.name }} needs a `command`, which starts the job"

args:
  - /opt/cotenant/job_runner.py
  - "{{ port }}"
  - "{{ workload.progress or '' }}"

env:
  COTENANT_DEVICE: "{{ 'cuda' if device.kind == 'gpu' else 'cpu' }}"
  # PyTorch would start a thread for each core that it sees, whatever the tenant's quota.
  OMP_NUM_THREADS: "{{ grant.threads or none }}"
