"""Causes temporary outages in the stack that the tests started."""

import contextlib
import socket
import subprocess
import threading
import time
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import yaml

from cotenant.stack import postgres
from cotenant.stack.state import AIRFLOW_ROLE, StackState
from cotenant.stack.supervisor.service import is_frozen
from tests.support.real_stack import eventually

OUTAGE_S = 20


def stop_postgres_for_a_while(home):
    with in_home(home) as state:
        postgres.stop_postgres()
        time.sleep(OUTAGE_S)
        postgres.start_postgres(state)


@contextlib.contextmanager
def in_home(home):
    """Point COTENANT_HOME at `home` for the block, and yield that stack's state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COTENANT_HOME", str(home))
        yield StackState.load()


def airflow_database(home, **options):
    with in_home(home) as state:
        return psycopg.connect(state.database_url(AIRFLOW_ROLE), **options)


def freeze_while_it_locks_a_dag_run(scheduler, database):
    """Stop the scheduler inside a transaction, and return the pid of its Postgres session.

    It is stopped and continued until Postgres confirms the worst case: the transaction has locked
    a DAG run, and the scheduler's workers have inherited the connection.
    """
    inherited = [c.laddr.port for each in scheduler.children() for c in each.net_connections()]
    query = """SELECT a.pid FROM pg_stat_activity a JOIN dag_run r ON r.xmax = a.backend_xid
        WHERE a.state = 'idle in transaction' AND a.client_port = ANY(%s)"""

    def catch():
        scheduler.suspend()
        eventually(lambda: is_frozen(scheduler), 60, 0.005)
        time.sleep(0.05)  # Postgres finishes any statement that is on its way.
        if found := database.execute(query, [inherited]).fetchone():
            return found[0]
        scheduler.resume()
        return None

    return eventually(catch, 120, 0.01)


@contextlib.contextmanager
def frozen(*processes):
    """Suspend the processes for the duration of the block."""
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


class ApiProxy:
    """A TCP proxy between Airflow and the Kubernetes API, whose connections a test can cut.

    Inside the `with` block, the kubeconfig points at the proxy.
    """

    def __init__(self, kubeconfig):
        self._kubeconfig, self._original = kubeconfig, kubeconfig.read_text()
        self._sockets, self._port = [], 0

    def __enter__(self):
        config = yaml.safe_load(self._original)
        cluster = config["clusters"][0]["cluster"]
        self._target = "127.0.0.1", urlsplit(cluster["server"]).port
        self._open()
        cluster["server"] = f"https://127.0.0.1:{self._port}"
        self._kubeconfig.write_text(yaml.safe_dump(config))
        return self

    def __exit__(self, *_):
        self._kubeconfig.write_text(self._original)
        self.close()

    def close_for_a_while(self):
        self.close()
        time.sleep(OUTAGE_S)
        self._open()

    def _open(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, self._sockets = listener.getsockname()[1], [listener]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(self._target)
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while chunk := source.recv(2**16):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def small_disk(folder):
    """Mount a 16 MiB disk on `folder`, and yield a function that fills it.

    Afterwards the disk's files are copied to the real `folder`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", folder], check=True)
    filler, aside = folder / "filler", folder.with_name("aside")

    def fill():
        with pytest.raises(OSError, match="No space left"), filler.open("wb", 0) as file:
            file.writelines(iter(lambda: bytes(4096), None))

    try:
        yield fill
    finally:
        filler.unlink(missing_ok=True)
        subprocess.run(["cp", "-a", folder, aside], check=True)
        subprocess.run(["umount", folder], check=True)
        subprocess.run(["cp", "-a", f"{aside}/.", folder], check=True)
