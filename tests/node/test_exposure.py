"""Tests what the real node exposes to the host, and to callers without its certificates."""

import ssl
import stat

import httpx
import psutil

from cotenant.stack.node.layout import BRIDGE, ETCD_PORT, KUBELET_PORT, NODE_IP, StateFolder
from tests.node.harness import PYTHON, Harness

ASK_WITH_AND_WITHOUT_CERTIFICATE = """
import ssl, sys, urllib.request
for url in sys.argv[1:]:
    for with_certificate in (True, False):
        tls = ssl.create_default_context(cafile="/pki/ca.crt")
        if with_certificate:
            tls.load_cert_chain("/pki/admin.crt", "/pki/admin.key")
        try:
            print(urllib.request.urlopen(url, context=tls).status)
        except OSError as error:
            print(getattr(error, "code", "refused"))
"""


def test_the_api_server_refuses_anonymous_callers(harness: Harness) -> None:
    url = harness.api().api_client.configuration.host
    tls = ssl.create_default_context(cafile=StateFolder(harness.folder).authority)

    assert httpx.get(f"{url}/version", verify=tls, trust_env=False).status_code == 401


def test_etcd_and_the_kubelet_need_a_certificate(harness: Harness) -> None:
    etcd = f"https://127.0.0.1:{ETCD_PORT}/version"
    kubelet = f"https://{NODE_IP}:{KUBELET_PORT}/pods"
    answers = harness.output_of(
        "caller",
        [PYTHON, "-c", ASK_WITH_AND_WITHOUT_CERTIFICATE, etcd, kubelet],
        volumes={"/pki": {"hostPath": {"path": str(harness.folder / "pki")}}},
        hostNetwork=True,  # The node's network, which is not the host's.
    )

    assert answers.split() == ["200", "refused", "200", "401"]


def test_the_host_sees_one_port_and_no_bridge(harness: Harness) -> None:
    pids = {process.pid for process in harness.processes()}
    listening = {
        f"https://{each.laddr.ip}:{each.laddr.port}"
        for each in psutil.net_connections("inet")
        if each.pid in pids and not each.raddr
    }

    assert listening == {harness.api().api_client.configuration.host}
    assert all(url.startswith("https://127.0.0.1:") for url in listening)
    assert BRIDGE not in psutil.net_if_addrs()


def test_only_the_owner_can_read_the_keys(harness: Harness) -> None:
    secrets = [harness.node.kubeconfig, *(harness.folder / "pki").iterdir()]

    assert {stat.S_IMODE(file.stat().st_mode) for file in secrets} == {0o600}
