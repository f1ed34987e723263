description: Tenants share one ResourceClaim of NVIDIA's DRA driver, by time-slicing or under MPS.
device_kind: gpu
compute_share: bookkeeping
memory_share: bookkeeping

options:
  sharing:
    description: >-
      The claim's strategy. MPS caps SMs and memory. It needs the driver's feature gate MPSSupport,
      and before release 0.5 also TimeSlicingSettings.
    choices: [time-slicing, mps]
    default: time-slicing

installed:
  - object: resource.k8s.io/v1/deviceclasses/gpu.nvidia.com
    fix: install NVIDIA's DRA driver with gpuResourcesEnabledOverride, on Kubernetes 1.34 or later

requires:
  - that: "{{ options.sharing != 'mps' or tenant.share == tenants[0].share }}"
    otherwise: >-
      a claim has one MPS limit for all its pods, so the shares must be equal, not
      {{ tenants | map(attribute='share') | map('round', 3) | join(', ') }}

node:
  plugin: dra
  dra_driver: gpu.nvidia.com

grant:
  pinned: true
  memory_limit_mib: "{{ tenant.memory_mib if options.sharing == 'mps' else none }}"
  memory_limit_covers: process
  thread_pct: "{{ tenant.percent if options.sharing == 'mps' else none }}"

objects:
  - apiVersion: resource.k8s.io/v1
    kind: ResourceClaim
    metadata: {name: "{{ object_name }}"}
    spec:
      devices:
        requests:
          - name: gpu
            exactly:
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel: {expression: "device.attributes['gpu.nvidia.com'].uuid == '{{ device.uuid }}'"}
        # The driver time-slices by default, with no feature gate.
        config: >-
          {{ [{'opaque': {'driver': 'gpu.nvidia.com', 'parameters': {
            'apiVersion': 'resource.nvidia.com/v1beta1', 'kind': 'GpuConfig',
            'sharing': {'strategy': 'MPS', 'mpsConfig': {
              'defaultActiveThreadPercentage': grant.thread_pct,
              'defaultPinnedDeviceMemoryLimit': '%dMi' % grant.memory_limit_mib,
          } } } } }] if options.sharing == 'mps' else none }}

pod:
  spec:
    resourceClaims: [{name: gpu, resourceClaimName: "{{ object_name }}"}]
container:
  resources:
    claims: [{name: gpu}]
  env:
    # CUDA images ask NVIDIA's runtime for every GPU. The claim alone must decide.
    - {name: NVIDIA_VISIBLE_DEVICES, value: void}

evidence:
  - {check: mps_client, when: "{{ options.sharing == 'mps' }}"}
