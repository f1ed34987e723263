import socket
import sys

import numpy as np
import psutil
import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.airflow.services import airflow_environment
from cotenant.stack.cache import cached_folder
from cotenant.stack.embedded_site import divide_cores
from cotenant.stack.gguf_conversion import from_bfloat16, interleave_halves
from cotenant.stack.processes import Daemon, free_port
from cotenant.stack.state import StackState


@pytest.mark.parametrize(
    ("count", "device", "spare"),
    [
        (1, [0], []),
        (2, [0, 1], []),
        (3, [1, 2], [0]),
        (4, [2, 3], [0, 1]),
        (6, [2, 3, 4, 5], [0, 1]),
    ],
)
def test_the_load_generator_gets_its_own_cores_where_there_are_enough(count, device, spare):
    assert divide_cores([[cpu] for cpu in range(count)]) == (device, spare)


def test_no_hyperthread_of_a_measured_core_goes_to_anything_else():
    assert divide_cores([[0, 4], [1, 5], [2, 6], [3, 7]]) == ([2, 3], [0, 1, 4, 5])
    assert divide_cores([[0, 1]]) == ([0, 1], [])


def test_an_interrupted_build_is_redone_and_a_finished_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("thing", "1", "Building", interrupted)
    cached_folder("thing", "1", "Building", lambda folder: (folder / "whole").touch())
    folder = cached_folder("thing", "1", "Building", interrupted)
    assert {path.name for path in folder.iterdir()} == {"whole", ".complete"}


def test_stopping_a_daemon_also_ends_children_that_outlived_it(tmp_path):
    daemon = Daemon("parent", tmp_path)
    daemon.start(["sh", "-c", "sleep 60 & echo $!"])
    with pytest.raises(CotenantError, match="parent stopped while starting"):
        daemon.wait_until(lambda: False, timeout_s=30)
    orphan = psutil.Process(int(daemon.log.read_text()))
    daemon.stop()
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_a_pid_that_another_process_has_taken_is_left_alone(tmp_path):
    bystander, stale = Daemon("bystander", tmp_path), Daemon("stale", tmp_path)
    bystander.start([sys.executable, "-c", "import time; time.sleep(60)"])
    try:
        record = (tmp_path / "bystander.pid").read_text()
        (tmp_path / "stale.pid").write_text(record.replace('"started": "', '"started": "1'))
        stale.stop()
        assert (stale.pid(), bool(bystander.pid())) == (None, True)
    finally:
        bystander.stop()


def test_a_taken_port_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert free_port(port) != port
    assert free_port(port) == port


def test_the_users_own_airflow_and_cluster_settings_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "production")
    monkeypatch.setenv("AIRFLOW__WEBSERVER__EXPOSE_CONFIG", "True")
    env = airflow_environment(StackState(), tmp_path / "kubeconfig")
    assert not {"KUBECONFIG", "AIRFLOW__WEBSERVER__EXPOSE_CONFIG"} & set(env)
    assert env["AIRFLOW__API_AUTH__JWT_SECRET"] != StackState().jwt_secret


def test_weights_are_widened_and_reordered_for_llama_cpp():
    assert from_bfloat16(bytes([0x80, 0x3F, 0x20, 0xC0]), [2]).tolist() == [1.0, -2.5]
    rows = np.arange(8, dtype=np.float32).reshape(8, 1)
    assert interleave_halves(rows, heads=2).ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
