description: NVIDIA's device plugin offers each GPU several times over. Nothing is limited.
device_kind: gpu
compute_share: bookkeeping
memory_share: bookkeeping

stack:
  # nvidia.com/gpu.shared where the plugin has `renameByDefault`.
  shared_resource: nvidia.com/gpu

node:
  plugin: nvidia
  plugin_config: "time-slicing-{{ [params.tenants, 2] | max }}"
  labels:
    # Only GPU feature discovery writes this. Without it the count decides, since the plugin's
    # other way of sharing, MPS, cannot run there.
    nvidia.com/gpu.sharing-strategy: ["", time-slicing]
    cloud.google.com/gke-gpu-sharing-strategy: ["", time-sharing]
  advertises_at_least:
    "{{ stack.shared_resource }}": "{{ site.devices | length * [params.tenants, 2] | max }}"

pod:
  spec: {runtimeClassName: "{{ site.runtime_class }}"}
container:
  resources:
    limits:
      "{{ stack.shared_resource }}": 1
