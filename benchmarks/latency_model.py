"""Measures how far the model of an engine's steps errs on requests that it was not fitted to.

Given the folder of one vLLM run (requests.jsonl and meta.json), it fits on the timings of the first
third of the requests and predicts the rest. Given LLM-Pilot's tables, it fits on every other number
of users and predicts those between. The last line is the worst error, in percent.
"""

import argparse
import json
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from cotenant.common.errors import InputError
from cotenant.common.input_files import read_limited
from cotenant.common.tables.table import InputFile, Table
from cotenant.planning.latency.requests import Recording, Requests, ServerLimits, Timings
from cotenant.planning.latency.steps import StepModel, fit_steps
from cotenant.reporting.formats import print_table

METRICS = ("TTFT p50", "TTFT p99", "time per token p50", "time per token p99")
LEAST_REQUESTS = 30
MOST_REQUESTS = 200_000
MOST_BYTES = 64 * 2**20
MOST_FAILED = 0.05

Count = Annotated[int, Field(ge=1, le=10**9)]


class VllmRequest(BaseModel):
    """One line of requests.jsonl."""

    input_toks: Count
    output_toks: Count
    queued_ts: FiniteFloat
    first_token_ts: FiniteFloat
    last_token_ts: FiniteFloat

    @model_validator(mode="after")
    def in_order(self) -> Self:
        if not self.queued_ts < self.first_token_ts <= self.last_token_ts:
            raise ValueError("queued_ts, first_token_ts and last_token_ts are out of order")
        return self


class EngineSettings(BaseModel):
    """The engine's settings in meta.json. The limits hold for each data-parallel rank."""

    max_num_seqs: Count
    max_num_batched_tokens: Count | None = None
    data_parallel_size: Count | None = None


class KvCache(BaseModel):
    """The KV cache, which only the longer form of meta.json describes."""

    num_kv_tokens: Count | None = None
    # vLLM caches prefixes unless it is told not to.
    enable_prefix_caching: bool | None = True


class Meta(BaseModel):
    """What the benchmark reads of meta.json."""

    engine_kwargs: EngineSettings
    kv_cache: KvCache | None = None

    def limits(self) -> ServerLimits:
        """Return the limits of one engine that stands for all the data-parallel ranks."""
        engine, cache = self.engine_kwargs, self.kv_cache or KvCache()
        counts = (engine.max_num_seqs, engine.max_num_batched_tokens, cache.num_kv_tokens)
        pooled = (count and count * (engine.data_parallel_size or 1) for count in counts)
        return ServerLimits(*pooled, prefix_caching=cache.enable_prefix_caching is not False)


class Comparison(NamedTuple):
    """The measured and the predicted values of METRICS, in ms."""

    measured: np.ndarray
    predicted: np.ndarray

    @property
    def errors_pct(self) -> np.ndarray:
        return 100 * (self.predicted / self.measured - 1)


def parse(schema: type[BaseModel], text: bytes, source: str):
    try:
        return schema.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(": ".join([source, *map(str, first["loc"]), first["msg"]])) from None
    except (ValueError, RecursionError):
        raise InputError(f"{source}: this is not JSON") from None


def read_run(folder: Path) -> tuple[Recording, ServerLimits]:
    """Return a vLLM run's requests in the order of their arrival, and its engine's limits."""
    file, meta = folder / "requests.jsonl", folder / "meta.json"
    rows = [
        parse(VllmRequest, line, f"{file}, line {number}")
        for number, line in enumerate(read_limited(file, MOST_BYTES).splitlines(), start=1)
        if line.strip()
    ]
    if len(rows) < LEAST_REQUESTS:
        raise InputError(f"{file}: {len(rows)} requests are too few; it takes {LEAST_REQUESTS}")
    rows.sort(key=lambda row: row.queued_ts)
    inputs, outputs, *times = (
        np.array([getattr(row, name) for row in rows]) for name in VllmRequest.model_fields
    )
    timings = Timings(*(each - rows[0].queued_ts for each in times))
    requests = Requests(timings.arrival_s, inputs, outputs)
    limits = parse(Meta, read_limited(meta), str(meta)).limits()
    return Recording(requests, timings, np.ones(len(rows), bool)), limits


def erase_after(run: Recording, first: int) -> Recording:
    """Return the run with the timings of all but its `first` requests erased."""
    is_early = np.arange(len(run.is_measured)) < first
    timings = Timings(*(np.where(is_early, times, np.nan) for times in run.timings))
    return Recording(run.requests, timings, is_early)


def fit_run(seen: Recording, limits: ServerLimits) -> tuple[StepModel, ServerLimits]:
    """Return the fitted model, and the limits with the KV cache's size if the timings show it.

    The shorter form of meta.json does not give that size, so a range of sizes is tried. The best
    is taken only if it errs less than half as much as a cache that never fills.
    """

    def fitted(size: float | None) -> tuple[float, StepModel, ServerLimits]:
        tried = limits._replace(kv_cache_tokens=size and round(size))
        model = fit_steps([seen], tried)
        missed_s = np.subtract(model.replay(seen.requests, tried), seen.timings)
        return float(np.mean(np.abs(missed_s[1:, seen.is_measured]))), model, tried

    given = fitted(limits.kv_cache_tokens)
    if limits.kv_cache_tokens:
        return given[1:]
    lengths = np.sort(seen.requests.input_tokens + seen.requests.output_tokens)
    sizes = np.geomspace(lengths[-1], lengths[-limits.max_sequences :].sum(), 16)
    best, ratio = min(map(fitted, sizes)), sizes[1] / sizes[0]
    for _ in range(6):
        size, ratio = best[2].kv_cache_tokens, ratio**0.5
        best = min(best, fitted(size * ratio), fitted(max(size / ratio, lengths[-1])))
    return (best if best[0] < given[0] / 2 else given)[1:]


def compare(run: Recording, predicted: Timings, counted: np.ndarray) -> Comparison:
    """Return the measured and the predicted percentiles of the counted requests."""
    if not np.any(counted & (run.timings.end_s > run.timings.first_token_s)):
        raise InputError("none of the requests to predict has a time per token")

    def percentiles(timings: Timings) -> np.ndarray:
        latencies = timings.latencies(run.requests.output_tokens)
        both = (latencies.ttft_ms, latencies.itl_ms)
        return np.concatenate([np.nanpercentile(ms[counted], [50, 99]) for ms in both])

    return Comparison(percentiles(run.timings), percentiles(predicted))


def predict_run(folder: Path, first: int | None = None) -> Comparison:
    """Fit on the `first` requests of a vLLM run, by default a third, and compare on the rest."""
    run, limits = read_run(folder)
    seen = erase_after(run, len(run.is_measured) // 3 if first is None else first)
    model, limits = fit_run(seen, limits)
    return compare(run, model.replay(seen.requests, limits), ~seen.is_measured)


def read_loads(file: Path) -> dict[int, Recording]:
    """Return LLM-Pilot's successful requests by the number of users, without failing loads."""
    of_request = ["start_ms", "input_tokens", "output_tokens", "latency_ms", "gap0_ms", "gap1_ms"]
    names = ["users", "status", *of_request]
    table = Table(InputFile.read(file), dict.fromkeys(names, ()), names, MOST_REQUESTS)
    users, succeeded = table.numbers("users", least=1, whole=True), table.numbers("status") == 200
    loads = {}
    for count in map(int, np.unique(users)):
        if np.mean(~succeeded[users == count]) > MOST_FAILED:
            continue
        load = table.only((users == count) & succeeded)
        order = np.argsort(load.numbers("start_ms"), kind="stable")
        start, inputs, outputs, latency, gap0, gap1 = (
            load.numbers(name)[order] for name in of_request
        )
        # A client has its first token after both of the first two gaps.
        timings = Timings(start / 1000, (start + gap0 + gap1) / 1000, (start + latency) / 1000)
        requests = Requests(timings.arrival_s, inputs.astype(int), outputs.astype(int), count)
        loads[count] = Recording(requests, timings, np.ones(len(order), bool))
    if len(loads) < 2:
        raise InputError(f"{file}: it takes two numbers of users at which few requests failed")
    return loads


def predict_loads(file: Path) -> dict[int, Comparison]:
    """Predict each number of users from a fit on the other half: every second number."""
    loads = read_loads(file)
    # The server's settings are not published, so no request waits for a slot or for memory.
    limits, users = ServerLimits(max(loads)), list(loads)
    compared = {}
    for seen, unseen in ((users[::2], users[1::2]), (users[1::2], users[::2])):
        model = fit_steps([loads[count] for count in seen], limits)
        for count in unseen:
            load = loads[count]
            compared[count] = compare(load, model.replay(load.requests, limits), load.is_measured)
    return dict(sorted(compared.items()))


def report(path: Path, first: int | None) -> float:
    """Print the table of errors for a run's folder or LLM-Pilot's tables, and return the worst."""
    if not path.exists():
        raise InputError(f"{path}: there is no such folder")
    if any((path / name).exists() for name in ("requests.jsonl", "meta.json", "timeseries.csv")):
        found = predict_run(path, first)
        rows = list(zip(METRICS, *found, found.errors_pct, strict=True))
        print_table(["metric", "measured, ms", "predicted, ms", "error, %"], rows, decimals=2)
        return float(np.max(np.abs(found.errors_pct)))
    listed = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in listed if file.suffix == ".csv"]
    if not files:
        raise InputError(
            f"{path}: give the folder of one run, which holds requests.jsonl and meta.json, or "
            "LLM-Pilot's CSV tables"
        )
    rows = [
        [file.stem, users, *found.errors_pct]
        for file in files
        for users, found in predict_loads(file).items()
    ]
    print_table(["table", "users", *(f"{name}, %" for name in METRICS)], rows, decimals=1)
    return float(np.max(np.abs([row[2:] for row in rows])))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="./run bench latency-model", description=__doc__)
    parser.add_argument("path", metavar="DIR", type=Path)
    parser.add_argument(
        "--first", metavar="N", type=int, help="fit on a vLLM run's first N requests"
    )
    given = parser.parse_args(arguments)
    try:
        worst = report(given.path, given.first)
    except (InputError, OSError) as error:
        parser.error(str(error))
    print(f"\nThe worst error, in percent:\n{worst:.2f}")


if __name__ == "__main__":
    main()
