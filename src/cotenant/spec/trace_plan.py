"""Works out what a run's servers need for the part of a trace that it replays."""

from collections.abc import Sequence

from cotenant.errors import InputError
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.params import RunParams
from cotenant.spec.plan_checks import MAX_PROMPT_TOKENS
from cotenant.spec.server_memory import block_tokens, cache_tokens_of
from cotenant.spec.serving import CHAT_TEMPLATE_TOKENS
from cotenant.spec.templates import Engine, Suite, Workload
from cotenant.spec.tenants import most_concurrency
from cotenant.spec.traces import TraceFacts, TraceRequest, deal, first_seconds, most_in_flight

_MOST_LINES_NAMED = 10


def trace_facts(
    catalogue: Catalogue,
    params: RunParams,
    engine: Engine,
    suite: Suite,
    workloads: Sequence[Workload],
) -> TraceFacts | None:
    if not params.trace:
        return None
    file = catalogue.trace(params.trace)
    replayed = first_seconds(file.requests, params.duration_s, params.trace_max_tokens)
    _require_within_context(params.trace, replayed, [*workloads, suite])
    hands = deal(replayed, params.load_parts)
    tokens = max(sum(request.input_tokens for request in hand) for hand in hands)
    if tokens > MAX_PROMPT_TOKENS:
        raise InputError(
            f"trace: {params.trace} gives one tenant {tokens} tokens of prompts, and the limit is "
            f"{MAX_PROMPT_TOKENS}; set duration_s to replay less of it"
        )
    block = max(block_tokens(engine, each) for each in workloads)

    def cache_tokens(request_tokens: int) -> int:
        return cache_tokens_of(request_tokens + CHAT_TEMPLATE_TOKENS, block)

    return TraceFacts(
        name=params.trace,
        sha256=file.sha256,
        requests_by_tenant=[len(hand) for hand in hands],
        longest_tokens=max(request.tokens for request in replayed),
        peak_tokens_by_tenant=[
            most_in_flight(
                hand, suite.max_sequences or slots, suite.request_timeout_s, cache_tokens
            )
            for hand, slots in zip(hands, most_concurrency(params), strict=True)
        ],
        left_out=len(first_seconds(file.requests, params.duration_s)) - len(replayed),
    )


def _require_within_context(
    name: str, requests: Sequence[TraceRequest], limited: Sequence[Workload | Suite]
) -> None:
    context, owner = min(
        (each.context_tokens, each.name) for each in limited if each.context_tokens
    )
    most = context - CHAT_TEMPLATE_TOKENS
    if not (
        long := sorted((each for each in requests if each.tokens > most), key=lambda r: r.line)
    ):
        return
    named = [f"line {each.line} has {each.tokens}" for each in long[:_MOST_LINES_NAMED]]
    more = f", and {len(long) - len(named)} more" if len(long) > len(named) else ""
    raise InputError(
        f"trace: {owner} takes at most {context} tokens, or {most} of prompt and reply beside the "
        f"chat template, which is too few for {len(long)} of the {len(requests)} requests of "
        f"{name}: {', '.join(named)}{more}. To leave such requests out, set trace_max_tokens={most}"
    )
