"""Measures how often a replica misses its SLO at the planned load, and how timid that load is.

./run bench sizing-error simulated
./run bench sizing-error [PROFILE [DEPLOYMENTS]]

With `simulated`, it plans from seeded simulated rounds, and deploys each plan on simulated servers.

Otherwise it needs `up` and an idle machine with two cores or more, and takes about 19 minutes. It
profiles a reranker in a closed loop, and prints the rate that it plans from that. Only then does it
deploy the reranker ten times, each at the planned rate and at three higher ones. To resume, name
the study of the profile, and that of the deployments if they have run too.

The target is that the SLO holds in at least 9 of 10 deployments, at a planned rate of at least 75%
of the median capacity then measured. The last line is that ratio.
"""

import json
import math
import subprocess
import sys
from dataclasses import replace
from statistics import median

from benchmarks.comparison import print_machine, print_ratio, say
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.planning.sizing.capacity import latency_curve_of
from cotenant.planning.sizing.configurations import measured_work, succeeded
from cotenant.planning.sizing.demand import Demand
from cotenant.planning.sizing.replicas import CapacityEstimator, replica_capacity
from cotenant.planning.store.measurements import read_sources
from cotenant.reporting.formats import print_table
from cotenant.study.verdict.wording import Reason
from cotenant.warehouse.reading import connect, find_subject, rows_of
from tests.support.simulated_fleets import CHAT, EMBEDDING, SLOTS, plan_outcomes

PLANS = 40
SIMULATED = (
    (CHAT, {"slo_ttft_ms": 500, "slo_percentile": 99}),
    (EMBEDDING, {"slo_latency_ms": 500, "slo_percentile": 90}),
)

SLO = {"slo_latency_ms": 700, "slo_percentile": 90}
DEMAND = Demand(rate=1, **SLO)
# The server gets half of the cores to itself, which leaves the others to the load generator.
SERVER = {"modes": ["cpu_partition"], "tenants": 1, "share": 0.5, "trials": 1}
SERVER |= {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "input_tokens": 32, "inputs": 2}
PROFILE = SERVER | {"rounds": 5, "concurrency": [1, 2, SLOTS], "duration_s": 8}
# Another seed makes the arrivals and the texts new too.
DEPLOYMENTS = SERVER | SLO | {"rounds": 10, "concurrency": [SLOTS], "duration_s": 12, "seed": 700}
# The multiples of the planned rate that each deployment gets. A miss at 4/3 shows the 75%.
FACTORS = (1, 1.15, 4 / 3, 1.6)


def run_words(params):
    return ["run", "compare_modes", *(f"--set={k}={json.dumps(v)}" for k, v in params.items())]


def deployment_params(planned):
    return DEPLOYMENTS | {"rates": [round(planned * factor, 2) for factor in FACTORS]}


def studies():
    with connect(warehouse_url()) as connection:
        return {row["study_id"] for row in rows_of(connection, "SELECT * FROM results.studies")}


def measure(params):
    """Run a study and return its id. If some of its runs fail, the others still count."""
    before = studies()
    program = [sys.executable, "-c", "from cotenant.cli.main import main; main()"]
    subprocess.run([*program, *run_words(params), "--wait"], check=False, stdout=sys.stderr)
    if len(new := studies() - before) != 1:
        sys.exit(f"Expected one new study, and found {len(new)}.")
    return new.pop()


def source_of(study):
    with connect(warehouse_url()) as connection:
        [source] = read_sources(connection, [study], None)
    if not source.judgement.parts:
        sys.exit(f"The study {study} has no run.")
    return source


def plan(source):
    """Print what is predicted from a profile, and return the planned rate."""
    [arm] = source.judgement.parts
    if isinstance(capacity := replica_capacity(arm, source, DEMAND), Reason):
        sys.exit(f"The profile gives no plan: {capacity}")
    planned = math.floor(100 * capacity.safe_load) / 100
    work = measured_work(arm)._replace(burstiness=1)
    # A reranker's reply is its first token.
    latency = CapacityEstimator(arm, source, work, DEMAND.goal).latencies_at(planned)
    print(f"Planned: {planned:g} requests/s. Predicted capacity: {capacity.likely_load:.2f}.")
    print(f"The model's error: {capacity.error_pct:.1f}%.")
    print(f"Predicted p90 at the planned rate: {latency['ttft_tail_ms'].value:.0f} ms.", flush=True)
    return planned


def tails_of(run, readings):
    """Return a run's latency at the SLO's percentile over its limit, at each usable rate."""
    curves = (
        latency_curve_of(replace(run, points=[point]), DEMAND.goal, readings)
        for point in run.points
    )
    points = (each for curve in curves for each in curve.load_points)
    return {each.load: each.values["slo_ratio"] for each in points if each.values["slo_ratio"]}


def capacity_of(tails):
    """Return the rate at which a deployment's tail reaches the limit, given `tails_of` it.

    The logarithm of the tail is interpolated from the highest pass to the miss above it, so a miss
    by chance at a lower rate cannot flatter the plan. It is infinite if the highest rate passed. If
    none did, it is the lowest rate, which is too high.
    """
    if not (passes := [rate for rate, tail in tails.items() if tail <= 1]):
        return min(tails)
    low = max(passes)
    if (high := min((rate for rate in tails if rate > low), default=None)) is None:
        return math.inf
    return low + (high - low) * math.log(1 / tails[low]) / math.log(tails[high] / tails[low])


def report(source):
    """Print each deployment's result, how many met the SLO, and the ratio to the capacity."""
    [arm] = source.judgement.parts
    rates, limit_ms = sorted(arm.example.settings["rates"]), SLO["slo_latency_ms"]
    planned = rates[0]
    rounds = {run.round: tails_of(run, source.judgement.readings) for run in succeeded(arm).runs}
    if not (judged := [tails[planned] for tails in rounds.values() if planned in tails]):
        sys.exit(f"No deployment has a usable point at {planned:g} requests/s.")
    capacities = {number: capacity_of(tails) for number, tails in rounds.items() if tails}
    rows = [
        [number, *(tails[x] * limit_ms if x in tails else None for x in rates), capacities[number]]
        for number, tails in rounds.items()
        if tails
    ]
    header = ["deployment", *(f"p90 ms at {rate:g}/s" for rate in rates), "capacity"]
    print_table(header, rows, decimals=1)
    print(f"Measured p90 at the planned rate: median {limit_ms * median(judged):.0f} ms.")
    print(
        f"The SLO held in {sum(tail <= 1 for tail in judged)} of the {len(judged)} deployments "
        f"whose planned rate could be judged, of {arm.deployments} in all."
    )
    if math.isinf(capacity := median(capacities.values())):
        capacity = max(rates)
        print("Most deployments missed at no usable rate, so the true ratio may be lower.")
    print(f"Measured capacity: median {capacity:.2f} requests/s. The planned rate over that:")
    print_ratio([planned], [capacity])


def print_simulated():
    rows = []
    for server, slo in SIMULATED:
        for spread, rounds in ((0.05, 1), (0.05, 2), (0.05, 3), (0.05, 5), (0.15, 1), (0.15, 5)):
            say(f"{server.kind}, a spread of {spread:.0%}, {rounds} rounds")
            outcomes = plan_outcomes(server, slo, PLANS, rounds, spread)
            rows.append([server.kind, f"{100 * spread:g}", rounds, *outcomes])
    header = ["server", "spread, %", "rounds", "plans with a load, %", "missed at safe, %"]
    header += ["missed at likely, %", "safe / capacity, %", "likely / capacity, %"]
    print_table(header, rows, decimals=1)


def main():
    if sys.argv[1:] == ["simulated"]:
        print_simulated()
        return
    print_machine()
    named = [find_subject(warehouse_url(), each) for each in sys.argv[1:3]]
    profile = named[0] if named else measure(PROFILE)
    say(f"To resume: ./run bench sizing-error {profile}")
    planned = plan(source_of(profile))
    deployments = named[1] if named[1:] else measure(deployment_params(planned))
    say(f"To print this again: ./run bench sizing-error {profile} {deployments}")
    report(source_of(deployments))


if __name__ == "__main__":
    main()
