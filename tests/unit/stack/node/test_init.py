from pathlib import Path

import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.node.init import Supervisor
from cotenant.stack.node.layout import SYSTEM_PATH


def test_a_daemon_that_dies_is_named_with_its_last_words(tmp_path: Path) -> None:
    supervisor = Supervisor(tmp_path, {"PATH": SYSTEM_PATH})
    supervisor.start(["sh", "-c", "echo disk full >&2; exit 3"])

    with pytest.raises(CotenantError, match=r"sh exited with 3.*\ndisk full"):
        supervisor.wait_until(lambda: False)
