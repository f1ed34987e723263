"""Which GPUs a node's container runtime puts in a container, and which requests it fails on.

The rules are those of NVIDIA's container toolkit 1.20 (internal/modifier/cdi.go,
internal/config/image/cuda_image.go and its NRI plugin) and of Google's device plugin. They use
nothing of cotenant's. The real node runs runc, so a container that NVIDIA's runtime would not
have started does start here, and gets the runtime's error at its first call into the driver.
"""

from tests.gpu.hardware import RefusedError

_JUST_IN_TIME = "runtime.nvidia.com/gpu="
_MANAGEMENT = "management.nvidia.com/gpu="
START_ERROR = 128


class Runtime:
    def __init__(self, profile, driver_folder):
        self._profile, self._driver_folder = profile, str(driver_folder)

    def attached(self, pod):
        """Return the names of the devices that a pod gets by its own spec, or None."""
        if pod.is_privileged and self._driver_folder in pod.host_paths:
            return ["all"]
        return self._by_annotation(pod) or self._by_variable(
            pod, pod.env.get("NVIDIA_VISIBLE_DEVICES")
        )

    def require_bare_names(self, pod, plugin, uuid):
        """Refuse a pod whose plugin passes a bare UUID in a variable that is not obeyed."""
        if not self._by_variable(pod, uuid):
            raise RefusedError(f"Nothing reads the NVIDIA_VISIBLE_DEVICES that {plugin} has set")

    def is_nvidias(self, pod):
        chosen = pod.spec.get("runtimeClassName") == "nvidia"
        return self._profile.runtime == "default" or (self._profile.runtime == "class" and chosen)

    def _by_variable(self, pod, listing):
        if listing in (None, "", "void", "none") or not self.is_nvidias(pod):
            return None
        if self._profile.toolkit == "hardened" and not pod.has_sys_admin:
            return None
        names = listing.split(",")
        if all(name.startswith(_JUST_IN_TIME) for name in names):
            return [name.removeprefix(_JUST_IN_TIME) for name in names]
        if self._profile.toolkit == "cdi":
            names = [name if "=" in name else _MANAGEMENT + name for name in names]
        return _from_cdi_files(names) if any("=" in name for name in names) else names

    def _by_annotation(self, pod):
        listing = pod.annotations.get(f"nvidia.cdi.k8s.io/container.{pod.container['name']}")
        if self._profile.toolkit != "nri" or not listing:
            return None
        if _MANAGEMENT in listing and pod.metadata["namespace"] not in self._profile.nri_namespaces:
            return None
        return _from_cdi_files(listing.split(","))


def _from_cdi_files(names):
    """Resolve CDI device names. The toolkit's own file has one device, which means every GPU."""
    if unknown := [name for name in names if name != f"{_MANAGEMENT}all"]:
        reason = f"failed to inject CDI devices: unresolvable CDI devices {', '.join(unknown)}"
        raise RefusedError(reason, START_ERROR)
    return ["all"]
