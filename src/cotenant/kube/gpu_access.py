"""Gives a pod access to GPUs without a device plugin, as the site's `gpu_access` says."""

from cotenant.config.expressions import merge
from cotenant.config.job_plans import PodPlan
from cotenant.config.site import GIVES_EVERY_GPU
from cotenant.config.templates import Volume
from cotenant.kube.naming import (
    CONTAINER,
    ROLE_LABEL,
)
from cotenant.kube.pods import (
    Manifest,
    env_patch,
    with_container,
)

# A patch that hides a pod from HAMi's webhook, which would otherwise hand every pod that asks for a
# GPU to HAMi's scheduler.
BYPASS_HAMI = {"metadata": {"labels": {"hami.io/webhook": "ignore"}}}


VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


# The ResourceClaimTemplate that a site with `gpu_access: dra` keeps in its namespace.
ADMIN_CLAIM = "cotenant-gpus"


DRA_CLASS = "gpu.nvidia.com"


_CDI_KIND = "runtime.nvidia.com/gpu"


# The toolkit's management kind has this one device, and none for a single GPU.
_NRI_ANNOTATION = {f"nvidia.cdi.k8s.io/container.{CONTAINER}": "management.nvidia.com/gpu=all"}


_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def with_gpus(plan: PodPlan, pod: Manifest, visible: str, capabilities: str | None) -> Manifest:
    """Return the pod with access to GPUs, past every device plugin, so it reserves no share.

    `visible` is `all`, or the UUIDs of GPUs or MIG instances with commas between them. With
    `capabilities` of None, the image's own NVIDIA_DRIVER_CAPABILITIES stay in force.
    """
    site = plan.site
    env = {VISIBLE_DEVICES: visible}
    if site.gpu_access in ("cdi", "cdi_sys_admin"):
        # The toolkit builds devices of this kind on the spot, so they need no plugin's CDI file.
        names = [name if "=" in name else f"{_CDI_KIND}={name}" for name in visible.split(",")]
        env = {VISIBLE_DEVICES: ",".join(names)}
    elif site.gpu_access in GIVES_EVERY_GPU:
        env = {VISIBLE_DEVICES: "void"}
        env |= {} if visible == "all" else {"CUDA_VISIBLE_DEVICES": visible}
    env |= {"NVIDIA_DRIVER_CAPABILITIES": capabilities} if capabilities else {}
    pod = _with_variables(pod, env)

    if site.gpu_access in ("variable_sys_admin", "cdi_sys_admin"):
        pod = with_container(pod, {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})
    elif site.gpu_access == "nri":
        pod = merge(pod, {"metadata": {"annotations": _NRI_ANNOTATION}})
    elif site.gpu_access == "dra":
        claim = {"name": ADMIN_CLAIM, "resourceClaimTemplateName": ADMIN_CLAIM}
        pod = with_container(pod, {"resources": {"claims": [{"name": ADMIN_CLAIM}]}})
        pod = merge(pod, {"spec": {"resourceClaims": [claim]}})
    elif site.gpu_access == "privileged":
        assert site.driver_folder
        pod = _with_host_driver(pod, site.driver_folder)
    runtime = {"runtimeClassName": site.runtime_class} if site.runtime_class else {}
    return merge(pod, BYPASS_HAMI, {"spec": runtime})


def admin_claim_template(namespace: str) -> Manifest:
    """Return the template of the claim by which a pod gets every GPU and reserves none."""
    request = {"deviceClassName": DRA_CLASS, "allocationMode": "All", "adminAccess": True}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": ADMIN_CLAIM, "namespace": namespace},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": request}]}}},
    }


def _with_host_driver(pod: Manifest, folder: Volume) -> Manifest:
    """Make a pod privileged, which gives it the device files, and mount the driver's files."""
    source = {"hostPath": {"path": folder.host_path, "type": "Directory"}}
    mount = {"name": "driver", "mountPath": folder.path, "readOnly": True}
    pod = with_container(pod, {"securityContext": {"privileged": True}, "volumeMounts": [mount]})
    pod = merge(pod, {"spec": {"volumes": [{"name": "driver", **source}]}})
    if pod["metadata"]["labels"][ROLE_LABEL] == "tenant":
        # An engine's image looks in /usr/local/nvidia already, and needs the rest of its own paths.
        return pod
    current = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    paths = {
        "PATH": [current.get("PATH", _DEFAULT_PATH), f"{folder.path}/bin"],
        "LD_LIBRARY_PATH": [current.get("LD_LIBRARY_PATH"), f"{folder.path}/lib64"],
    }
    return _with_variables(
        pod, {name: ":".join(filter(None, each)) for name, each in paths.items()}
    )


def _with_variables(pod: Manifest, variables: dict[str, str]) -> Manifest:
    """Set a container's variables, in place of any that it has under the same names."""
    [container] = pod["spec"]["containers"]
    kept = [each for each in container["env"] if each["name"] not in variables]
    without = pod | {"spec": pod["spec"] | {"containers": [container | {"env": kept}]}}
    return with_container(without, env_patch(**variables))
