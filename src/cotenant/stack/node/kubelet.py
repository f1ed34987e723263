"""The kubelet's settings."""

import json

from cotenant.stack.node.control_plane import KUBECONFIG
from cotenant.stack.node.layout import (
    CONFIG_DIR,
    CONTAINERD_SOCKET,
    INNER_STATE,
    KUBELET_PORT,
    NODE_IP,
    NODE_NAME,
)
from cotenant.stack.node.plan import Plan

CONFIG_FILE = CONFIG_DIR / "kubelet.json"

COMMAND = [
    "kubelet",
    f"--config={CONFIG_FILE}",
    f"--kubeconfig={KUBECONFIG}",
    f"--root-dir={INNER_STATE.scratch}/kubelet",
    f"--hostname-override={NODE_NAME}",
    f"--node-ip={NODE_IP}",
]


def config_text(plan: Plan) -> str:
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
