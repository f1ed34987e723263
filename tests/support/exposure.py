"""Checks what a running stack exposes to the machine's other users and to the network."""

import json
import re
import socket
import stat
from contextlib import suppress
from ipaddress import ip_address

import httpx
import psutil
import psycopg
import pytest
import yaml


def processes_of(home):
    """Return the processes named in a home's pid files, and all their descendants."""
    pids = [json.loads(file.read_text())["pid"] for file in home.glob("*/*.pid")]
    leaders = [psutil.Process(pid) for pid in pids]
    return [member for leader in leaders for member in (leader, *leader.children(recursive=True))]


def assert_closed_to_others(home):
    """Check that the stack listens only on loopback, requires credentials and leaks no secret."""
    state = json.loads((home / "stack.json").read_text())
    admin, runs = (
        yaml.safe_load((home / "node" / name).read_text())
        for name in ("kubeconfig", "runs.kubeconfig")
    )
    kubernetes = httpx.URL(admin["clusters"][0]["cluster"]["server"])
    processes = processes_of(home)
    _assert_only_these_ports(
        processes, {state["postgres_port"], state["airflow_port"], kubernetes.port}
    )
    _assert_credentials_required(state, kubernetes)

    secrets = [*state["database_passwords"].values(), runs["users"][0]["user"]["token"]]
    secrets += [
        state[key] for key in ("airflow_password", "api_secret", "jwt_secret", "fernet_key")
    ]
    secret = re.compile(
        "|".join(["PRIVATE KEY-----", "client-key-data", *map(re.escape, secrets)]).encode()
    )
    assert secret.search((home / "airflow/passwords.json").read_bytes())
    assert [file for file, text in _open_files_and_logs(home) if secret.search(text)] == []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert not secret.search(" ".join(process.cmdline()).encode()), process.name()


def _assert_only_these_ports(processes, ports):
    pids = {process.pid for process in processes}
    ours = [each for each in psutil.net_connections("inet") if each.pid in pids]
    listening = {
        tuple(each.laddr)
        for each in ours
        if each.status == psutil.CONN_LISTEN or (each.type == socket.SOCK_DGRAM and not each.raddr)
    }
    assert listening == {("127.0.0.1", port) for port in ports}
    assert [each for each in ours if each.raddr and not ip_address(each.raddr.ip).is_loopback] == []


def _assert_credentials_required(state, kubernetes):
    airflow = f"http://127.0.0.1:{state['airflow_port']}"
    with httpx.Client(trust_env=False, verify=False, timeout=60) as anonymous:
        for url in (
            f"{airflow}/api/v2/dags",
            f"{airflow}/execution/connections/cotenant_warehouse",
            f"{kubernetes}/version",
        ):
            assert anonymous.get(url).status_code in (401, 403), url
    for role in state["database_passwords"]:
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(host="127.0.0.1", port=state["postgres_port"], user=role, password="-")


def _open_files_and_logs(home):
    """Yield the path and content of each log, and of each file that other users may access.

    Only the file's mode counts, since the user may have made the home folder readable to all.
    """
    for file in home.rglob("*"):
        with suppress(FileNotFoundError):
            mode = file.lstat().st_mode
            if stat.S_ISREG(mode) and (mode & 0o077 or file.suffix == ".log"):
                yield file, file.read_bytes()
