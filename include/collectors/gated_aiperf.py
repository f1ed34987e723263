"""AIPerf's own command line, made to stop at the load agent's gate around each phase.

AIPerf has no barrier between processes. Its profiler hook could act as one, but only on the model
server's own address, which would put a proxy in the path of every measured request. So this wraps
the one method that runs a phase; requests, timing and exports stay AIPerf's.
"""

import asyncio
import http.client
import json
import os
from typing import Any

from aiperf.cli import app
from aiperf.timing.phase.runner import PhaseRunner

_run_phase = PhaseRunner.run


def _tell_agent(action: str, **message: object) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["COTENANT_GATE_PORT"]))
    try:
        body = json.dumps({"tenant": os.environ["COTENANT_TENANT"], **message})
        connection.request("POST", f"/{action}", body)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the gate refused: {response.read().decode()}")
    finally:
        connection.close()


async def _run_phase_gated(runner: Any, *args: Any, **kwargs: Any) -> Any:
    name = runner._config.phase_name
    await asyncio.to_thread(_tell_agent, "arrive", phase=name)
    stats = await _run_phase(runner, *args, **kwargs)
    account = {
        "start_ns": stats.start_ns,
        "end_ns": stats.requests_end_ns,
        "duration_s": stats.expected_duration_sec,
        "sent": stats.requests_sent,
        "cancelled": stats.was_cancelled,
    }
    completed = stats.requests_completed
    await asyncio.to_thread(_tell_agent, "leave", phase=name, account=account, completed=completed)
    return stats


# At import, so that AIPerf's child processes get it however they are started.
PhaseRunner.run = _run_phase_gated

if __name__ == "__main__":
    app()
