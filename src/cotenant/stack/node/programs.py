"""The node's programs that come from conda-forge."""

from cotenant.stack.cache import conda_environment

_PACKAGES = (
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "etcd=3.4.16",
    "runc=1.4.1",
    "cni-plugins=1.3.0",
)
_PROGRAMS = {
    "bin": (
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubelet",
        "runc",
    ),
    "lib/cni": ("bridge", "host-local", "loopback"),
}


def obtain_kubernetes() -> dict[str, str]:
    """Each program's path, by its name."""
    prefix = conda_environment("kubernetes", _PACKAGES)
    return {
        name: str(prefix / folder / name) for folder, names in _PROGRAMS.items() for name in names
    }
