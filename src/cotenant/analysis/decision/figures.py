"""The figures by which arms are compared, named as the columns of `results.points`."""

from typing import NamedTuple


class Figure(NamedTuple):
    label: str
    more_is_better: bool


FIGURES = {
    "tokens_per_s": Figure("tokens/s", True),
    "tokens_per_s_span": Figure("tokens/s over the span", True),
    "tokens_per_s_summed": Figure("tokens/s summed", True),
    "goodput_tokens_per_s": Figure("goodput, tokens/s", True),
    "ttft_p50_ms": Figure("TTFT p50, ms", False),
    "ttft_p99_ms": Figure("TTFT p99, ms", False),
    "itl_p50_ms": Figure("ITL p50, ms", False),
    "itl_p99_ms": Figure("ITL p99, ms", False),
    "joules_per_token": Figure("joules per token", False),
}
# The soundest first. One kind is never compared with another.
THROUGHPUTS = ("tokens_per_s", "tokens_per_s_span", "tokens_per_s_summed")
# For each, the records that it comes from, and its rank among them.
PERCENTILES = {
    f"{name}_p{rank}_ms": (f"{name}_ms", rank) for name in ("ttft", "itl") for rank in (50, 99)
}
TAILS: tuple[str, ...] = ("ttft_p99_ms", "itl_p99_ms")
