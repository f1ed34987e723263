"""A server is ready when it completes a request. Health pages answer even when it cannot."""

import json
from http import HTTPStatus

from cotenant.cluster.channel import BROKEN_CONNECTION, PodConnection

PROBE_TOKENS = 4
PROBE_PROMPT = "Count to ten."


def why_no_completion(
    connection: PodConnection, model: str, tokens: int = PROBE_TOKENS, prompt: str = PROBE_PROMPT
) -> str | None:
    """Return None if the server produced tokens within the connection's time limit."""
    request = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
    }
    try:
        status, body = connection.post("/v1/chat/completions", request)
    except TimeoutError:
        return f"no completion within {connection.timeout} s"
    except BROKEN_CONNECTION:
        return "its port does not answer"
    text = body.decode(errors="replace")
    if status != HTTPStatus.OK:
        return f"it answers HTTP {status}: {text[:200]}"
    try:
        if json.loads(text)["usage"]["completion_tokens"] > 0:
            return None
    except (ValueError, KeyError, TypeError):
        pass
    return f"its answer holds no tokens: {text[:200]}"
