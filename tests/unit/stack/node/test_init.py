from pathlib import Path

import pytest

from cotenant.common.errors import CotenantError
from cotenant.stack.node.init import NodeDaemons
from cotenant.stack.node.layout import SYSTEM_PATH


def test_a_daemon_that_dies_is_named_with_the_end_of_its_log(tmp_path: Path) -> None:
    daemons = NodeDaemons(tmp_path, {"PATH": SYSTEM_PATH})
    daemons.start(["sh", "-c", "echo disk full >&2; exit 3"])

    with pytest.raises(CotenantError, match=r"sh exited with 3.*\ndisk full"):
        daemons.wait_until(lambda: False)
