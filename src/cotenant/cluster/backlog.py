"""Keeps one point's backlog out of the next."""

import time
from collections.abc import Callable, Sequence

from cotenant.analysis.records import TenantLoad
from cotenant.errors import CotenantError
from cotenant.spec.run_plan import BACKLOG_LIMIT_S


def await_no_backlog(
    loads: Sequence[TenantLoad],
    why_no_completion: Callable[[str], str | None],
    meanwhile: Callable[[], None] = lambda: None,
    limit_s: float = BACKLOG_LIMIT_S,
) -> bool:
    """Returns whether any server had to be asked.

    A server may go on with requests that were given up. One more, as long as any of them, queues
    behind those and so ends after them.
    """
    deadline = time.monotonic() + limit_s
    suspects = [load.tenant for load in loads if len(load.successes) < load.offered]
    for tenant in suspects:
        while reason := why_no_completion(tenant):
            if time.monotonic() > deadline:
                raise CotenantError(
                    f"{tenant} has not recovered {limit_s:g} s after an overload: {reason}"
                )
            meanwhile()
            time.sleep(1)
    return bool(suspects)
