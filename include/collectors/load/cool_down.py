"""Ends a tenant's cool-down as soon as every tenant's measured requests have been answered.

A cool-down is an unmeasured phase that follows a level with the same load. Without it, a service
with short requests would fall silent while a slow neighbour still works on measured ones, and those
would be faster than they are on a shared device.
"""

import asyncio
from functools import partialmethod
from pathlib import Path
from typing import Any

from aiperf.timing.phase.runner import PhaseRunner

_POLL_S = 0.02

_await_sent = PhaseRunner._wait_for_sending_complete


def install_cool_down(stop_files: dict[str, str]) -> None:
    """Patch AIPerf to stop sending in each of these phases once that phase's file exists."""
    PhaseRunner._wait_for_sending_complete = partialmethod(_await_sent_or_stopped, stop_files)


async def _await_sent_or_stopped(runner: Any, stop_files: dict[str, str], *args: Any) -> None:
    has_sent = runner._progress.all_credits_sent_event

    async def stop_at(file: Path) -> None:
        while not has_sent.is_set():
            if file.exists():
                runner._execution_task.cancel()
                has_sent.set()
            else:
                await asyncio.sleep(_POLL_S)

    if name := stop_files.get(runner._config.phase_name):
        await asyncio.gather(_await_sent(runner, *args), stop_at(Path(name)))
    else:
        await _await_sent(runner, *args)
