"""The command lines and configuration files of etcd, Kubernetes, containerd and runc."""

import base64
import json
import os
import shlex
import sys
from pathlib import Path

import yaml

from cotenant.stack.node import gpu_runc, rootless_runc
from cotenant.stack.node.gpu_offer import RUNTIME_CLASS
from cotenant.stack.node.isolation import NETWORK_FILE
from cotenant.stack.node.layout import (
    API_PORT,
    BIN_DIR,
    CONFIG_DIR,
    CONTAINERD_SOCKET,
    ETCD_PORT,
    IMAGE,
    INNER_STATE,
    KUBELET_PORT,
    NODE_IP,
    NODE_NAME,
    BootPlan,
    StateFolder,
)

KUBECONFIG = CONFIG_DIR / "kubeconfig"

_ETCD_URL = f"https://127.0.0.1:{ETCD_PORT}"
_ETCD_PEER_URL = f"https://127.0.0.1:{ETCD_PORT + 1}"
_SERVER, _ADMIN, _AUTHORITY = INNER_STATE.server, INNER_STATE.admin, INNER_STATE.authority
_CONTROLLER_FLAGS = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]

ETCD = [
    "etcd",
    "--logger=zap",
    f"--data-dir={INNER_STATE.etcd}",
    f"--listen-client-urls={_ETCD_URL}",
    f"--advertise-client-urls={_ETCD_URL}",
    f"--listen-peer-urls={_ETCD_PEER_URL}",
    f"--initial-advertise-peer-urls={_ETCD_PEER_URL}",
    f"--initial-cluster=default={_ETCD_PEER_URL}",
    "--enable-grpc-gateway=false",
    *(
        flag
        for side in ("", "peer-")
        for flag in (
            f"--{side}client-cert-auth",
            f"--{side}trusted-ca-file={_AUTHORITY}",
            f"--{side}cert-file={_SERVER.certificate}",
            f"--{side}key-file={_SERVER.key}",
        )
    ),
]

API_SERVER = [
    "kube-apiserver",
    "--bind-address=127.0.0.1",
    f"--secure-port={API_PORT}",
    # A loopback address may be advertised only when no Service is kept pointing at it.
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",
    "--service-cluster-ip-range=10.96.0.0/24",
    f"--tls-cert-file={_SERVER.certificate}",
    f"--tls-private-key-file={_SERVER.key}",
    f"--client-ca-file={_AUTHORITY}",
    "--anonymous-auth=false",
    "--authorization-mode=RBAC",
    "--profiling=false",
    f"--etcd-servers={_ETCD_URL}",
    f"--etcd-cafile={_AUTHORITY}",
    f"--etcd-certfile={_ADMIN.certificate}",
    f"--etcd-keyfile={_ADMIN.key}",
    "--service-account-issuer=https://kubernetes.default.svc",
    f"--service-account-key-file={INNER_STATE.token_key}",
    f"--service-account-signing-key-file={INNER_STATE.token_key}",
    "--kubelet-preferred-address-types=InternalIP",
    f"--kubelet-certificate-authority={_AUTHORITY}",
    f"--kubelet-client-certificate={_ADMIN.certificate}",
    f"--kubelet-client-key={_ADMIN.key}",
]

CONTROLLER_MANAGER = [
    "kube-controller-manager",
    *_CONTROLLER_FLAGS,
    f"--service-account-private-key-file={INNER_STATE.token_key}",
    f"--root-ca-file={_AUTHORITY}",
    f"--flex-volume-plugin-dir={INNER_STATE.scratch}/volume-plugins",
]

SCHEDULER = ["kube-scheduler", *_CONTROLLER_FLAGS]
KUBELET_CONFIG = CONFIG_DIR / "kubelet.json"
KUBELET = [
    "kubelet",
    f"--config={KUBELET_CONFIG}",
    f"--kubeconfig={KUBECONFIG}",
    f"--root-dir={INNER_STATE.scratch}/kubelet",
    f"--hostname-override={NODE_NAME}",
    f"--node-ip={NODE_IP}",
]

CONTAINERD_CONFIG = CONFIG_DIR / "containerd.toml"
ROOTLESS_RUNC = BIN_DIR / "rootless-runc"
GPU_RUNC = BIN_DIR / "gpu-runc"

CONTAINERD = ["containerd", f"--config={CONTAINERD_CONFIG}"]

# Copying a tiny image is cheap and, unlike overlayfs, works on any file system for any user.
_SNAPSHOTTER = "native"
_CREATE = '*" create --bundle "*'


def kubeconfig_text(state: StateFolder, port: int) -> str:
    """Return a self-contained kubeconfig of the node's administrator."""
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority-data": _base64_of(state.authority),
    }
    user = {
        "client-certificate-data": _base64_of(state.admin.certificate),
        "client-key-data": _base64_of(state.admin.key),
    }
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": NODE_NAME, "cluster": cluster}],
            "users": [{"name": "admin", "user": user}],
            "contexts": [{"name": NODE_NAME, "context": {"cluster": NODE_NAME, "user": "admin"}}],
            "current-context": NODE_NAME,
        }
    )


def kubelet_config_text(plan: BootPlan) -> str:
    """Return the kubelet's configuration file."""
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE_IP,
        "port": KUBELET_PORT,
        "healthzPort": 0,
        "readOnlyPort": 0,
        "tlsCertFile": str(INNER_STATE.server.certificate),
        "tlsPrivateKeyFile": str(INNER_STATE.server.key),
        "authentication": {
            "anonymous": {"enabled": False},
            "x509": {"clientCAFile": str(INNER_STATE.authority)},
        },
        "authorization": {"mode": "Webhook"},
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "podLogsDir": f"{INNER_STATE.scratch}/pod-logs",
        "volumePluginDir": f"{INNER_STATE.scratch}/volume-plugins",
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": plan.enforces_limits,
        "enforceNodeAllocatable": ["pods"] if plan.enforces_limits else [],
        "featureGates": {"KubeletInUserNamespace": plan.rootless},
        "failCgroupV1": False,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        # There is no DNS. A closed port fails look-ups at once, and spares each pod a warning.
        "resolvConf": "",
        "clusterDNS": ["127.0.0.1"],
        # The disk and memory are the host's, so the kubelet must not make room in them: it would
        # evict tenants in mid-run, and delete an image that no registry has.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {},
        "localStorageCapacityIsolation": False,
    }
    return json.dumps(config, indent=2)


def _base64_of(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def containerd_config_text(plan: BootPlan) -> str:
    """Return containerd's configuration, in format 2, which 1.6 and 1.7 read and 2 converts."""
    return f"""\
version = 2
root = "{INNER_STATE.scratch}/containerd"
state = "{CONTAINERD_SOCKET.parent}"
# These would write to /opt, or run what the host keeps there.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[grpc]
address = "{CONTAINERD_SOCKET}"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
stream_server_address = "127.0.0.1"
# Lowering an OOM score needs a capability that even root may lack.
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{BIN_DIR}"
conf_dir = "{NETWORK_FILE.parent}"

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{_SNAPSHOTTER}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{_runc(plan)}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{RUNTIME_CLASS}]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{RUNTIME_CLASS}.options]
BinaryName = "{GPU_RUNC}"
"""


def gpu_runc_text(plan: BootPlan) -> str:
    """Return a script that stands in for runc, and adds the GPUs to each new container."""
    helper = _python_command(gpu_runc.__file__, str(INNER_STATE.gpu_offer))
    return _wrapper(_CREATE, helper, _runc(plan))


def rootless_runc_text(plan: BootPlan) -> str:
    """Return a shell script that runs the hook `rootless_runc` and then the real runc.

    The hook runs when a container is created and, if containers have no cgroups, when one is
    killed.
    """
    limits = "keep-limits" if plan.enforces_limits else "drop-limits"
    calls = _CREATE
    # With a cgroup, runc finds every process itself. Starting Python would only use up the 10 s
    # in which containerd must clear an ended container, or else back off and try again.
    if not plan.enforces_limits:
        calls += ' | *" kill --all "*'
    return _wrapper(calls, _python_command(rootless_runc.__file__, limits), BIN_DIR / "runc")


def _runc(plan: BootPlan) -> Path:
    return ROOTLESS_RUNC if plan.rootless else BIN_DIR / "runc"


def _python_command(*words: str) -> str:
    command = shlex.join([sys.executable, "-I", "-S", *words])
    # The daemons inherit no environment, but some Pythons cannot start without this.
    libraries = os.environ.get("LD_LIBRARY_PATH")
    return f"LD_LIBRARY_PATH={shlex.quote(libraries)} {command}" if libraries else command


def _wrapper(calls: str, helper: str, runc: Path) -> str:
    """Return a shell script that runs runc, after `helper` if the arguments match `calls`.

    `calls` is a pattern of the shell's `case`.
    """
    return f"""\
#!/bin/sh
case " $* " in
    {calls}) {helper} "$@" || exit ;;
esac
exec {runc} "$@"
"""


def import_command(plan: BootPlan, archive: Path) -> list[str]:
    """Return the command that loads an image archive into containerd."""
    # From version 2, ctr hands imports to a service that unpacks only for overlayfs.
    local = ["--local"] if plan.containerd_major >= 2 else []
    ctr = ["ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io"]
    return [*ctr, "images", "import", *local, f"--snapshotter={_SNAPSHOTTER}", str(archive)]
