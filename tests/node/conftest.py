"""Fixtures for the tests of the embedded Kubernetes node.

The tests run against the real node, with no Airflow and no Postgres. They run as the current user,
and the long tests run them again as `nobody`.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from cotenant.common.paths import cache_dir
from tests.node import as_plain_user
from tests.node.harness import Harness


@pytest.fixture(
    scope="package", params=["this-user", pytest.param("plain-user", marks=pytest.mark.long)]
)
def harness(request: pytest.FixtureRequest) -> Iterator[Harness]:
    if persistent_folder := os.environ.get(
        "KEPT_NODE_FOLDER"
    ):  # tests/vm cuts the power under this node.
        harness = Harness(Path(persistent_folder), as_user=[])
        harness.node.start()
        yield harness
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        as_user = _become_nobody(Path(temporary)) if request.param == "plain-user" else []
        # The path is longer than a socket's path may be, and awkward to quote.
        harness = Harness(Path(temporary, "it's a home " + "x" * 110, "node"), as_user)
        if problems := harness.call("inspect_host().problems"):
            pytest.skip(" ".join(problems))
        try:
            harness.call("node.start()")
            yield harness
        finally:
            harness.call("node.stop()")


def _become_nobody(folder: Path) -> list[str]:
    if os.geteuid() != 0:
        pytest.skip("the other run of this test was already made as a plain user")
    home = cache_dir() / "test-user-home"  # It persists, so downloads happen once.
    home.mkdir(parents=True, exist_ok=True)
    for path in (home, folder):
        os.chown(path, as_plain_user.NOBODY, as_plain_user.NOBODY)
    return [sys.executable, as_plain_user.__file__, str(home)]
