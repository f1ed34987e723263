from pathlib import Path

import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.node.programs import find_containerd, obtain_containerd


def install(folder: Path, name: str, script: str = "") -> None:
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("banner", "version"),
    [
        ("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1", (1, 6)),
        ("containerd containerd.io 1.7.27 05044ec0", (1, 7)),
        ("containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b71", (2, 1)),
        ("containerd github.com/containerd/containerd 1.4.13~ds1", None),
        ("something else", None),
    ],
)
def test_versions(tmp_path: Path, banner: str, version: tuple[int, int] | None) -> None:
    install(tmp_path, "containerd", f"echo '{banner}'")
    install(tmp_path, "containerd-shim-runc-v2")
    assert find_containerd(str(tmp_path)) is None, "ctr is missing"

    install(tmp_path, "ctr")
    found = find_containerd(str(tmp_path))
    assert (found.version if found else None) == version


def test_without_apt_the_user_gets_the_command(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    install(tmp_path, "dnf")
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(CotenantError, match="sudo dnf install containerd"):
        obtain_containerd()


def test_a_failed_download_gives_the_cause_and_the_command(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    install(tmp_path, "apt-get", "echo no route >&2; exit 100")
    install(tmp_path, "dpkg-deb")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    with pytest.raises(CotenantError, match=r"no route\n.*sudo apt-get install containerd"):
        obtain_containerd()
