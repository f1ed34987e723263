"""Checks that every point that is not excluded is right, against a stub that logs its timings.

./run bench generator-accuracy [--burners N] [--random N] [--seed N]

The real load agent and AIPerf send loads from easy to impossible, closed and open. It needs an
idle machine, which it makes busy with N CPU burners. With --random, it draws N shapes of load in
place of the listed ones. It exits 1 if a point that was kept is wrong, or if an easy load was
excluded without burners.

The stub's TTFT runs from a request's arrival to its first token. Its throughput is what the load
that was asked for would have got: in a closed loop, the window's tokens scaled from the requests
that the stub held to those asked for; in an open loop, its tokens had each request come on time.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cotenant.benchmark.load.batch import LoadBatch
from cotenant.benchmark.metrics.pod_output import parse_phase
from cotenant.benchmark.metrics.point_values import point_values
from cotenant.reporting.formats import print_table
from tests.support.builders import plan
from tests.support.load_agent import load_agent

DURATION_S = 5


class Shape(NamedTuple):
    """A stub's speed and the loads that it gets. The first `easy` of them must not be excluded."""

    arrival: str
    tenants: int
    ttft_ms: float
    gap_ms: float
    tokens: int
    loads: list[float]
    easy: int = 0


SHAPES = [
    Shape("closed", 1, 10, 2, 4, [1, 8, 32]),
    Shape("closed", 1, 20, 2.5, 32, [1, 4, 16, 64], easy=2),
    Shape("closed", 1, 20, 1, 256, [1, 8, 32], easy=1),
    Shape("closed", 1, 80, 20, 4, [4, 16, 32, 48, 256], easy=2),
    Shape("closed", 2, 50, 10, 32, [2, 8, 32, 256], easy=2),
    Shape("closed", 4, 100, 15, 64, [4, 16, 64], easy=2),
    Shape("poisson", 1, 20, 2, 16, [5, 20, 50, 150, 1000], easy=2),
    Shape("poisson", 2, 100, 10, 64, [4, 20, 80, 400], easy=2),
    Shape("bursty", 1, 200, 0, 8, [5, 50, 250], easy=1),
]


def random_shape(draws):
    arrival, tenants = draws.choice(["closed", "poisson", "bursty"]), draws.choice([1, 1, 2, 3])
    ttft_ms, gap_ms = (round(10 ** draws.uniform(*ends), 1) for ends in ((0.7, 2.5), (0, 1.3)))
    tokens, lowest = round(2 ** draws.uniform(2, 7)), draws.randint(tenants, 6)
    factor = 3 if arrival == "closed" else 4
    return Shape(arrival, tenants, ttft_ms, gap_ms, tokens, [lowest * factor**n for n in range(4)])


@contextmanager
def running(code, *arguments):
    """Run Python code in a session of its own, as another pod's or user's program would."""
    command = [sys.executable, "-c", code, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def stub(log):
    return running("import sys; from benchmarks.timing_stub import main; main(sys.argv[1])", log)


def burner():
    return running("import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass")


def truth(loads, logs, point):
    """Return the stub's tokens per second, and its TTFTs in ms."""
    tokens_per_s, ttfts_ms = 0, []
    start_ns, end_ns = point["window_start_ns"], point["window_end_ns"]
    for load, log in zip(loads, logs, strict=True):
        served = sorted(map(json.loads, log.readlines()))
        served = [each for each in served if each[0] >= load.phase.start_ns]
        ttfts_ms += [(own[0] - got_ns) / 1e6 for got_ns, _, own in served]
        if load.phase.is_open:
            for due_ns, (got_ns, _, written_ns) in zip(load.phase.due_ns, served, strict=False):
                inside = sum(start_ns <= each - got_ns + due_ns < end_ns for each in written_ns)
                tokens_per_s += inside * 1e9 / (end_ns - start_ns)
        else:
            inside = sum(start_ns <= each < end_ns for *_, own in served for each in own)
            spans_ns = np.array([(got_ns, own[-1]) for got_ns, _, own in served])
            serving_s = np.diff(spans_ns.clip(start_ns, end_ns)).sum() / 1e9
            tokens_per_s += load.phase.generator.concurrency * inside / serving_s
    return tokens_per_s, ttfts_ms


def measure(agent, batch_number, shape, burners):
    """Yield a row for each of the shape's loads."""
    is_closed = shape.arrival == "closed"
    levels = {"concurrency": shape.loads} if is_closed else {"rates": shape.loads}
    run_plan = plan(
        "cpu_shared",
        **{"concurrency": [shape.tenants]} | levels,
        arrival=shape.arrival,
        tenants=shape.tenants,
        trials=1,
        duration_s=DURATION_S,
        input_tokens=16,
        output_tokens=shape.tokens,
    )
    with ExitStack() as stack:
        folder, urls, logs = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}, []
        for tenant in run_plan.tenants:
            port = int(stack.enter_context(stub(folder / tenant.name)).stdout.readline())
            path = f"{shape.ttft_ms}/{shape.gap_ms}/v1/chat/completions"
            urls[tenant.name] = f"http://127.0.0.1:{port}/{path}"
            logs.append(stack.enter_context((folder / tenant.name).open()))
        batch = LoadBatch(agent, run_plan, batch_number)
        batch.start(urls, run_plan.levels)
        batch.warm_up()
        for number, level in enumerate(run_plan.levels):
            with ExitStack() as others:
                for _ in range(burners):
                    others.enter_context(burner())
                files = dict(batch.run_level(level))
            loads = [parse_phase(files, tenant, shape.tokens) for tenant in urls]
            point = point_values(loads, level, run_plan).point
            yield row(shape, point, *truth(loads, logs, point), number < shape.easy and not burners)
        batch.finish()


def row(shape, point, tokens_per_s, ttfts_ms, must_be_kept):
    """Return a table row that compares a measured point with the stub's own timings."""
    error_pct = 100 * ((point["tokens_per_s"] or 0) / tokens_per_s - 1)
    true_ms = np.percentile(ttfts_ms, [50, 99])
    errors_ms = np.array([point["ttft_p50_ms"], point["ttft_p99_ms"]], float) - true_ms
    is_right = abs(error_pct) <= 5 and all(abs(errors_ms) <= np.maximum(3, true_ms / 10))
    if point["flags"]:
        verdict = "EASY, BUT EXCLUDED" if must_be_kept else "excluded"
    else:
        verdict = "right" if is_right else "WRONG"
    return {
        "load": f"{shape.arrival} {point['load']:g}",
        "tenants": shape.tenants,
        "stub": f"{shape.ttft_ms:g} ms + {shape.tokens} x {shape.gap_ms:g} ms",
        "requests/s": point["rate_reached_per_s"],
        "tokens/s": point["tokens_per_s"],
        "error %": round(error_pct, 2),
        "TTFT p50 error ms": round(errors_ms[0], 2),
        "TTFT p99 error ms": round(errors_ms[1], 2),
        "verdict": verdict,
        "flags": ", ".join(point["flags"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--burners", type=int, default=0, metavar="N")
    parser.add_argument("--random", type=int, default=0, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws = random.Random(options.seed)
    shapes = [random_shape(draws) for _ in range(options.random)] or SHAPES
    with tempfile.TemporaryDirectory() as folder, load_agent(Path(folder), plan()) as agent:
        rows = [
            each
            for number, shape in enumerate(shapes, start=1)
            for each in measure(agent, number, shape, options.burners)
        ]
    print_table(list(rows[0]), [list(each.values()) for each in rows], decimals=1)
    verdicts = [each["verdict"] for each in rows]
    print(", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts)))
    sys.exit(any(each.isupper() for each in verdicts))


if __name__ == "__main__":
    main()
