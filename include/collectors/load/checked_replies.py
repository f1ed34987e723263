"""Makes AIPerf count a reply that is not streamed as a success only if it holds a real result.

On its own, AIPerf takes any page for a transcript and an empty list for an embedding. It also drops
the server's count of input tokens from these replies.
"""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from aiperf.common.models import ParsedResponse
from aiperf.endpoints.cohere_rankings import CohereRankingsEndpoint
from aiperf.endpoints.openai_audio_transcription import AudioTranscriptionEndpoint
from aiperf.endpoints.openai_embeddings import EmbeddingsEndpoint


def _has_embeddings(reply: Any) -> bool:
    # llama.cpp writes null for a value that is not a number.
    return all(each["embedding"][0] is not None for each in reply["data"])


def _has_rankings(reply: Any) -> bool:
    return all(each["relevance_score"] is not None for each in reply["results"])


def _has_text(reply: Any) -> bool:
    return bool(reply["text"].strip())


def install_reply_checks() -> None:
    """Patch AIPerf's endpoints for embeddings, reranking and transcription."""
    for endpoint, has_result in (
        (EmbeddingsEndpoint, _has_embeddings),
        (CohereRankingsEndpoint, _has_rankings),
        (AudioTranscriptionEndpoint, _has_text),
    ):
        endpoint.parse_response = partialmethod(_parse, endpoint.parse_response, has_result)


class _ParsedOnce:
    """A response whose JSON is parsed only once, since an embedding's may be megabytes long."""

    def __init__(self, response: Any) -> None:
        self._response, self._json = response, response.get_json()

    def get_json(self) -> Any:
        return self._json

    def __getattr__(self, name: str) -> Any:
        return getattr(self._response, name)


def _parse(
    endpoint: Any, parse: Callable[..., Any], has_result: Callable[[Any], bool], response: Any
) -> Any:
    """Return the parsed reply, or None, which makes AIPerf record a failed request."""
    reply = (response := _ParsedOnce(response)).get_json()
    try:
        parsed = parse(endpoint, response) if has_result(reply) else None
    except (LookupError, TypeError, AttributeError):
        return None
    if not parsed:
        return None
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    # Some rerankers give only a total. A transcription's total would include the text.
    tokens = usage.get("prompt_tokens") or ("results" in reply and usage.get("total_tokens"))
    counts = {"prompt_tokens": tokens} if tokens else None
    return ParsedResponse(perf_ns=parsed.perf_ns, data=parsed.data, usage=counts)
