import subprocess
from pathlib import Path

import pytest

from cotenant.stack.node import rootless_runc, settings
from cotenant.stack.node.layout import BootPlan


@pytest.mark.parametrize(
    ("limits_gap", "call", "programs"),
    [
        (None, "create --bundle /b a", ["helper", "runc"]),
        (None, "kill --all a 9", ["runc"]),
        ("no cgroup", "create --bundle /b a", ["helper", "runc"]),
        ("no cgroup", "kill --all a 9", ["helper", "runc"]),
        ("no cgroup", "state a", ["runc"]),
    ],
)
def test_python_runs_before_runc_only_where_it_is_needed(
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    limits_gap: str | None,
    call: str,
    programs: list[str],
) -> None:
    helper, runc = tmp_path / "helper.py", tmp_path / "runc"
    helper.write_text("print('helper')")
    runc.write_text("#!/bin/sh\necho runc")
    runc.chmod(0o755)
    monkeypatch.setattr(rootless_runc, "__file__", str(helper))
    monkeypatch.setattr(settings, "BIN_DIR", tmp_path)
    plan = BootPlan(
        port=0,
        rootless=True,
        limits_gap=limits_gap,
        in_systemd_scope=limits_gap is None,
        programs={},
        containerd_major=1,
    )

    command = ["sh", "-c", settings.rootless_runc_text(plan), "runc", *call.split()]

    assert subprocess.check_output(command, text=True).split() == programs
