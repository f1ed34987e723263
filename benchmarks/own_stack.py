"""A stack in a home of its own, so that a benchmark leaves nothing in the user's warehouse."""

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
        shutil.rmtree(stack.home / "templates")  # The tests' own, which the demo would run too.
        try:
            yield stack
        finally:
            stack.command("down")


def await_success(run: DagRun) -> None:
    if run.ending() != "success":
        raise SystemExit(f"The run failed, so it gives no figure: {run.stored()}")
