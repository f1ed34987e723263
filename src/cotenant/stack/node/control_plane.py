"""The command lines of etcd and the Kubernetes control plane."""

from cotenant.stack.node.layout import API_PORT, CONFIG_DIR, ETCD_PORT, INNER_STATE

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
