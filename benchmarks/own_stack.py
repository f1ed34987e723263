"""Gives a benchmark a temporary home, so that it leaves nothing in the user's warehouse."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.real_stack import DagRun, RealStack


@contextmanager
def new_home() -> Iterator[RealStack]:
    with tempfile.TemporaryDirectory(prefix="cotenant-bench-") as folder:
        os.environ["COTENANT_HOME"] = folder
        stack = RealStack(Path(folder))
        shutil.rmtree(stack.home / "templates")  # The demo would run the tests' templates too.
        try:
            yield stack
        finally:
            stack.command("down")


def await_success(run: DagRun) -> None:
    if run.ending() != "success":
        raise SystemExit(f"The run failed, so it gives no figure: {run.stored()}")
