"""Saturates each tenant alone, to see whether its core limit holds it back.

Under the real load, busy tenants hold each other back whether they are limited or not.
"""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from cotenant.analysis.gpu_scene import SmUse
from cotenant.cluster.channel import Agent
from cotenant.orchestration.run import LiveAttempt
from cotenant.orchestration.samples import store_samples
from cotenant.spec.estimate import SOLO_LOAD_S
from cotenant.spec.serving import CHAT_TEMPLATE_TOKENS
from cotenant.spec.tenant_plan import Tenant

logger = logging.getLogger(__name__)
_MAX_REPLY_TOKENS = 256
_MAX_PROMPT_WORDS = 2048
_MAX_CLIENTS = 32
# Requests that wait at the server, so that the GPU does not idle between two others.
_SPARE_CLIENTS = 2
# Each is one token in common tokenizers.
_WORDS = ("one", "two", "red", "blue", "day", "time", "water", "house", "book", "tree")


def sm_use_alone(attempt: LiveAttempt, collector: Agent) -> dict[str, list[SmUse]]:
    """Return the SM use of each tenant that has a core limit, while it alone was saturated."""
    spans = {}
    for tenant in (each for each in attempt.plan.tenants if each.checks("compute_cap")):
        start_ns = collector.call("clock")["time_ns"]
        if reason := _saturate(attempt, tenant):
            logger.warning("%s could not be loaded: %s", tenant.name, reason)
        else:
            # The requests that finish after that time no longer saturate it.
            spans[tenant.name] = start_ns, start_ns + SOLO_LOAD_S * 10**9
    store_samples(attempt, collector)
    telemetry = attempt.measurements.telemetry
    return {name: telemetry.sm_use_between(name, *span) for name, span in spans.items()}


def _saturate(attempt: LiveAttempt, tenant: Tenant) -> str | None:
    """Keep the tenant's server full for SOLO_LOAD_S, or return why a request failed."""
    assert tenant.serving
    words, reply_tokens = _request_size(
        attempt.plan.params.execution, tenant.serving.context_tokens
    )
    stop = threading.Event()

    def send_requests() -> str | None:
        try:
            # Opening a port-forward for each request would take longer than the GPU's work on it.
            with attempt.pods.client(tenant.name, reply_tokens) as request:
                while not stop.is_set():
                    # A fresh prompt each time, which no prefix cache can answer.
                    prompt = " ".join(random.choices(_WORDS, k=words))
                    # A server may close a connection between requests, so a failure is retried.
                    if reason := request(prompt) and request(prompt):
                        return reason
            return None
        finally:
            stop.set()

    clients = min(_MAX_CLIENTS, tenant.serving.max_sequences + _SPARE_CLIENTS)
    with ThreadPoolExecutor(clients) as pool:
        try:
            reasons = [pool.submit(send_requests) for _ in range(clients)]
            stop.wait(SOLO_LOAD_S)
        finally:
            stop.set()
    return next(filter(None, (each.result() for each in reasons)), None)


def _request_size(execution: str, context_tokens: int) -> tuple[int, int]:
    """Return the words of a prompt and the tokens of a reply that keep a GPU evenly busy.

    The load must be even, or the engine's own peaks would look like a limiter's bursts. Graphs
    run the decoding, so a limiter that misses them shows only in long replies. Without graphs,
    decoding waits for the CPU, and only reading long prompts fills the GPU.
    """
    room_tokens = max(2, context_tokens - CHAT_TEMPLATE_TOKENS)
    if execution == "graph":
        return 4, min(_MAX_REPLY_TOKENS, room_tokens)
    return min(_MAX_PROMPT_WORDS, room_tokens * 3 // 4), 1
