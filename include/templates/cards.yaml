# The facts that a site's `card` fills in. `products` are the names that NVML gives the card.
# No card needs an entry: `discover` reads its facts from the driver. Entries serve for
# planning without a GPU, and for MIG profiles where the driver does not list them.
# The values are from public listings of `nvidia-smi` and of CUDA's device properties. Where listings
# differ, the smaller memory is given. A run reads the real values, and stops if they differ.

a100-40gb:
  products: [NVIDIA A100-SXM4-40GB, NVIDIA A100-PCIE-40GB]
  compute_capability: "8.0"
  memory_mib: 40960
  sms: 108
  sms_per_chunk: 2
  mig_profiles:
    - {name: 1g.5gb, sms: 14, memory_mib: 4864, per_gpu: 7}
    - {name: 1g.10gb, sms: 14, memory_mib: 9856, per_gpu: 4}
    - {name: 2g.10gb, sms: 28, memory_mib: 9856, per_gpu: 3}
    - {name: 3g.20gb, sms: 42, memory_mib: 19968, per_gpu: 2}
    - {name: 4g.20gb, sms: 56, memory_mib: 19968, per_gpu: 1}
    - {name: 7g.40gb, sms: 98, memory_mib: 40192, per_gpu: 1}

a100-80gb:
  products: [NVIDIA A100-SXM4-80GB, NVIDIA A100 80GB PCIe]
  compute_capability: "8.0"
  memory_mib: 81920
  sms: 108
  sms_per_chunk: 2
  mig_profiles:
    - {name: 1g.10gb, sms: 14, memory_mib: 9728, per_gpu: 7}
    - {name: 1g.20gb, sms: 14, memory_mib: 19968, per_gpu: 4}
    - {name: 2g.20gb, sms: 28, memory_mib: 19968, per_gpu: 3}
    - {name: 3g.40gb, sms: 42, memory_mib: 40192, per_gpu: 2}
    - {name: 4g.40gb, sms: 56, memory_mib: 40192, per_gpu: 1}
    - {name: 7g.80gb, sms: 98, memory_mib: 80640, per_gpu: 1}

a30:
  products: [NVIDIA A30]
  compute_capability: "8.0"
  memory_mib: 24576
  sms: 56
  mig_profiles:
    - {name: 1g.6gb, sms: 14, memory_mib: 5952, per_gpu: 4}
    - {name: 2g.12gb, sms: 28, memory_mib: 11968, per_gpu: 2}
    - {name: 4g.24gb, sms: 56, memory_mib: 24000, per_gpu: 1}

h100-sxm:
  products: [NVIDIA H100 80GB HBM3]
  compute_capability: "9.0"
  memory_mib: 81559
  sms: 132
  sms_per_chunk: 8
  mig_profiles:
    - {name: 1g.10gb, sms: 16, memory_mib: 9856, per_gpu: 7}
    - {name: 1g.20gb, sms: 26, memory_mib: 19968, per_gpu: 4}
    - {name: 2g.20gb, sms: 32, memory_mib: 19968, per_gpu: 3}
    - {name: 3g.40gb, sms: 60, memory_mib: 40192, per_gpu: 2}
    - {name: 4g.40gb, sms: 64, memory_mib: 40448, per_gpu: 1}
    - {name: 7g.80gb, sms: 132, memory_mib: 81152, per_gpu: 1}

h100-pcie:
  products: [NVIDIA H100 PCIe]
  compute_capability: "9.0"
  memory_mib: 81559
  sms: 114
  sms_per_chunk: 8
  mig_profiles:
    - {name: 1g.10gb, sms: 14, memory_mib: 9984, per_gpu: 7}
    - {name: 1g.20gb, sms: 14, memory_mib: 20096, per_gpu: 4}
    - {name: 2g.20gb, sms: 30, memory_mib: 20096, per_gpu: 3}
    - {name: 3g.40gb, sms: 46, memory_mib: 40448, per_gpu: 2}
    - {name: 4g.40gb, sms: 62, memory_mib: 40448, per_gpu: 1}
    - {name: 7g.80gb, sms: 114, memory_mib: 81152, per_gpu: 1}

h100-nvl:
  products: [NVIDIA H100 NVL]
  compute_capability: "9.0"
  memory_mib: 95830
  sms: 132
  sms_per_chunk: 8
  mig_profiles:
    - {name: 1g.12gb, sms: 16, memory_mib: 10880, per_gpu: 7}
    - {name: 1g.24gb, sms: 26, memory_mib: 22016, per_gpu: 4}
    - {name: 2g.24gb, sms: 32, memory_mib: 22016, per_gpu: 3}
    - {name: 3g.47gb, sms: 60, memory_mib: 47232, per_gpu: 2}
    - {name: 4g.47gb, sms: 64, memory_mib: 47232, per_gpu: 1}
    - {name: 7g.94gb, sms: 132, memory_mib: 94848, per_gpu: 1}

h200:
  products: [NVIDIA H200]
  compute_capability: "9.0"
  memory_mib: 143771
  sms: 132
  sms_per_chunk: 8
  mig_profiles:
    - {name: 1g.18gb, sms: 16, memory_mib: 16384, per_gpu: 7}
    - {name: 1g.35gb, sms: 26, memory_mib: 33024, per_gpu: 4}
    - {name: 2g.35gb, sms: 32, memory_mib: 33024, per_gpu: 3}
    - {name: 3g.71gb, sms: 60, memory_mib: 71168, per_gpu: 2}
    - {name: 4g.71gb, sms: 64, memory_mib: 71168, per_gpu: 1}
    - {name: 7g.141gb, sms: 132, memory_mib: 143104, per_gpu: 1}

# The B200's MIG profiles are left to the driver, since their sizes differ by 7% between listings.
b200: {products: [NVIDIA B200], compute_capability: "10.0", memory_mib: 183359, sms: 148}

rtx-pro-6000:
  products: [NVIDIA RTX PRO 6000 Blackwell Server Edition]
  compute_capability: "12.0"
  memory_mib: 97887
  sms: 188
  mig_profiles:
    - {name: 1g.24gb, sms: 46, memory_mib: 23680, per_gpu: 4}
    - {name: 2g.48gb, sms: 94, memory_mib: 47616, per_gpu: 2}
    - {name: 4g.96gb, sms: 188, memory_mib: 97280, per_gpu: 1}

l4: {products: [NVIDIA L4], compute_capability: "8.9", memory_mib: 23034, sms: 58}
l40s: {products: [NVIDIA L40S], compute_capability: "8.9", memory_mib: 46068, sms: 142}
a10: {products: [NVIDIA A10], compute_capability: "8.6", memory_mib: 23028, sms: 72}
a10g: {products: [NVIDIA A10G], compute_capability: "8.6", memory_mib: 23028, sms: 80}
t4: {products: [Tesla T4], compute_capability: "7.5", memory_mib: 15360, sms: 40}
v100-16gb: {products: [Tesla V100-SXM2-16GB], compute_capability: "7.0", memory_mib: 16384, sms: 80}
v100-32gb:
  products: [Tesla V100-SXM2-32GB, Tesla V100-PCIE-32GB]
  compute_capability: "7.0"
  memory_mib: 32768
  sms: 80
