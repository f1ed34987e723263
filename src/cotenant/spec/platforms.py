"""The kinds of cluster that a site can be on, and the ways in which a pod gets a GPU there."""

from typing import Literal

Platform = Literal["kubernetes", "eks", "bottlerocket", "gke", "aks", "k3s", "openshift"]

# How a pod reaches a GPU without a device plugin, from the least privilege to the most:
#   variable            NVIDIA_VISIBLE_DEVICES with bare UUIDs
#   cdi                 the same variable, with the CDI names runtime.nvidia.com/gpu=UUID
#   nri                 the annotation that the toolkit's NRI plugin reads
#   dra                 a ResourceClaim with admin access
#   variable_sys_admin  as `variable`, with the capability SYS_ADMIN
#   cdi_sys_admin       as `cdi`, with the capability SYS_ADMIN
#   privileged          a privileged container, with the host's driver folder
GpuAccess = Literal[
    "variable", "cdi", "nri", "dra", "variable_sys_admin", "cdi_sys_admin", "privileged"
]
# These give a pod every GPU of the node, so CUDA_VISIBLE_DEVICES has to choose among them.
GIVES_EVERY_GPU: tuple[GpuAccess, ...] = ("nri", "dra", "privileged")
