import platform
from pathlib import Path

import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.node import LocalNode
from cotenant.stack.node.host import explain_namespace_failure


def test_another_architecture_is_refused_before_any_download(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    with pytest.raises(CotenantError, match="needs Linux on x86-64"):
        LocalNode(tmp_path / "node").start()
    assert not (tmp_path / "cache").exists()


def test_a_node_that_never_started_can_be_asked_and_stopped(tmp_path: Path) -> None:
    node = LocalNode(tmp_path / "node")
    node.stop()

    assert (node.is_running(), node.is_ready()) == (False, False)
    assert not any(tmp_path.iterdir())


def test_the_setting_that_forbids_user_namespaces_is_named(tmp_path: Path) -> None:
    setting = tmp_path / "kernel" / "apparmor_restrict_unprivileged_userns"
    setting.parent.mkdir()
    setting.write_text("1\n")
    fix = "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"
    assert fix in explain_namespace_failure("denied", tmp_path)

    setting.write_text("0\n")
    assert "(denied)" in explain_namespace_failure("denied", tmp_path)
