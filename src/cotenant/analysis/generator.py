"""Whether the load generator kept up. If not, a point measures it and not the device."""

from collections.abc import Sequence

import numpy as np

from cotenant.analysis.figures import percentile
from cotenant.analysis.records import NS_PER_MS, TenantLoad
from cotenant.analysis.request_table import NO_TIME

MAX_BUSY_PCT = 90
MAX_LAG_MS = 100
MAX_LAG_OF_TTFT = 0.1


def busy_pct(loads: Sequence[TenantLoad]) -> float | None:
    known = [load.phase.busy_pct for load in loads if load.phase.busy_pct is not None]
    return max(known, default=None)


def send_lag_p99_ms(loads: Sequence[TenantLoad]) -> float | None:
    lags_ms = [np.empty(0)]
    for load in loads:
        due_ns = load.measured.scheduled(load.phase.due_ns)
        due_ns = np.where(due_ns, due_ns, load.measured.issued_ns)
        lags_ns = (load.measured.start_ns - due_ns)[due_ns != NO_TIME]
        lags_ms.append(lags_ns.clip(0) / NS_PER_MS)
    return percentile(np.concatenate(lags_ms), 99)


def why_saturated(
    busy_pct: float | None, lag_p99_ms: float | None, ttft_p50_ms: float | None
) -> str | None:
    if busy_pct is not None and busy_pct >= MAX_BUSY_PCT:
        return f"a process of the load generator used {busy_pct:.0f}% of a core"
    allowed_ms = max(MAX_LAG_MS, MAX_LAG_OF_TTFT * (ttft_p50_ms or 0))
    if lag_p99_ms is not None and lag_p99_ms > allowed_ms:
        return f"the load generator sent requests {lag_p99_ms:.0f} ms late at the 99th percentile"
    return None
