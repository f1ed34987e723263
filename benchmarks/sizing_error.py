"""Measures how often the count of `plan size` misses the SLO, and the error of its latencies.

./run bench sizing-error simulated
./run bench sizing-error [STUDY]

With `simulated`, it sizes fleets from seeded simulated rounds and deploys each count once more.

Otherwise it needs `up` and an idle machine.
It measures three rates, or takes them from STUDY. Then it predicts two others for each mode, one of
them the mean capacity, prints the predictions, and only then runs them.
The ratio is of the predicted to the measured TTFT at the SLO's percentile, as medians of all four.
"""

import json
import subprocess
import sys
from dataclasses import replace

from benchmarks.comparison import print_ratio
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.config.params import Goal
from cotenant.planning.sizing.capacity import Range, RoundCurves, latency_curve_of
from cotenant.planning.sizing.configurations import succeeded
from cotenant.reporting.formats import print_table
from cotenant.study.store.facts import read_study
from cotenant.study.verdict.judgement import Judgement
from cotenant.warehouse.reading import connect, find_subject
from tests.support.simulated_fleets import plan_outcomes

PLANS = 500
TENANTS = {"cpu_exclusive": 1, "cpu_partition": 2}
MEASURED_RATES, BETWEEN = [0.6, 1.4, 2.2], 0.8
SHARED = {"rounds": 3, "concurrency": [4], "duration_s": 50, "trials": 1}
SHARED |= {"input_tokens": 8, "output_tokens": 8}
GOAL = Goal(slo_ttft_ms=2000, slo_percentile=90)
FIGURES = ("ttft_p50_ms", "ttft_tail_ms", "itl_p50_ms")


def cotenant(*words):
    command = [sys.executable, "-c", "from cotenant.cli.main import main; main()", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(**params):
    settings = (f"--set={name}={json.dumps(value)}" for name, value in (SHARED | params).items())
    cotenant("run", "compare_modes", *settings, "--wait")
    return find_subject(warehouse_url(), None)


def rounds_of(study, mode):
    with connect(warehouse_url()) as connection:
        judgement = Judgement(read_study(connection, study))
    [arm] = [succeeded(each) for each in judgement.arms if each.mode == mode]
    return RoundCurves(
        [latency_curve_of(run, GOAL, judgement.readings) for run in arm.runs], is_closed=False
    )


def predict(rounds, rate_per_tenant):
    """Interpolate the latencies as a plan does, also at a load that a plan would not give."""
    ranges = (rounds.at(rate_per_tenant, name).named(name) for name in FIGURES)
    return {name: value for each in ranges for name, value in each.items()}


def compare(study, predictions):
    with connect(warehouse_url()) as connection:
        judgement = Judgement(read_study(connection, study))
    rows = []
    for arm in judgement.arms:
        for rate, predicted in predictions[arm.mode].items():
            at_this_rate = (
                replace(run, points=[point for point in run.points if point.load == rate])
                for run in arm.runs
            )
            ladders = [latency_curve_of(run, GOAL, judgement.readings) for run in at_this_rate]
            load_points = [rung for ladder in ladders for rung in ladder.load_points]
            met = f"{sum(rung.holds for rung in load_points)} of {len(load_points)}"
            for name in FIGURES:
                observed = Range.over([rung.values[name] for rung in load_points])
                prediction = (predicted[f"{name}{end}"] for end in ("", "_low", "_high"))
                error_pct = observed.value and 100 * (predicted[name] / observed.value - 1)
                rows.append([arm.mode, f"{rate:g}", met, name, *prediction, *observed, error_pct])
    header = ["mode", "requests/s", "SLO met", "figure", "predicted", "low", "high"]
    print_table([*header, "measured", "low", "high", "error %"], rows, decimals=1)
    tails = [(row[4], row[7]) for row in rows if row[3] == "ttft_tail_ms" and row[7]]
    if not tails:
        sys.exit("No tail was measured, so there is no ratio.")
    print_ratio(*zip(*tails, strict=True))


def print_misses():
    rows = [
        [f"{100 * spread:g}", rounds, *plan_outcomes(PLANS, rounds, spread)]
        for spread in (0.05, 0.15)
        for rounds in (1, 2, 3, 5)
    ]
    header = ["spread, %", "rounds", "fits, %", "count missed, %", "likeliest missed, %"]
    print_table([*header, "count / likeliest"], rows, decimals=1)


def main():
    if sys.argv[1:] == ["simulated"]:
        print_misses()
        return
    study = sys.argv[1] if sys.argv[1:] else measure(modes=[*TENANTS], rates=MEASURED_RATES)
    predictions = {}
    for mode, tenants in TENANTS.items():
        rounds = rounds_of(study, mode)
        capacity = tenants * rounds.capacity().value
        rates = sorted({BETWEEN, int(100 * capacity) / 100} - {*MEASURED_RATES})
        predictions[mode] = {rate: predict(rounds, rate / tenants) for rate in rates}
    print(json.dumps(predictions, indent=2), flush=True)
    arms = [{"mode": mode, "name": mode, "rates": [*own]} for mode, own in predictions.items()]
    # Use another seed, so that the arrivals and the prompts are new too.
    compare(measure(arms=arms, seed=7), predictions)


if __name__ == "__main__":
    main()
