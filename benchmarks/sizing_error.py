"""How far `plan size` errs on loads that were not measured. Needs `up` and an idle machine.

./run bench sizing-error [STUDY]

It measures three rates, or takes them from STUDY. Then it predicts two others for each mode, one of
them the very capacity that it would plan with, prints the predictions, and only then runs them.
The ratio is of the predicted to the measured TTFT at the SLO's percentile, as medians of all four.
"""

import json
import subprocess
import sys
from dataclasses import replace

from benchmarks.comparison import print_ratio
from cotenant.analysis.decision.judgement import Judgement
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.planning.sizing.ladder import ladder_of
from cotenant.planning.sizing.rounds import Range
from cotenant.report.formats import print_table
from cotenant.spec.goal import Goal
from cotenant.warehouse.facts import read_study
from cotenant.warehouse.reading import connect
from cotenant.warehouse.subjects import find_subject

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


def predict(study, mode, rate):
    tenants = TENANTS[mode]
    rows = cotenant(
        *("plan", "size", "--study", study, "--models", tenants, "--rate", rate / tenants),
        *("--slo-ttft-ms", GOAL.slo_ttft_ms, "--slo-percentile", GOAL.slo_percentile),
        *("--format", "json"),
    )
    [group] = next(row["groups"] for row in json.loads(rows) if row["mode"] == mode)
    assert group["gpus"] == 1, group
    return group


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
            ladders = [ladder_of(run, GOAL, judgement.readings) for run in at_this_rate]
            rungs = [rung for ladder in ladders for rung in ladder.rungs]
            met = f"{sum(rung.holds for rung in rungs)} of {len(rungs)}"
            for name in FIGURES:
                seen = Range.over([rung.values[name] for rung in rungs])
                foreseen = (predicted[f"{name}{end}"] for end in ("", "_low", "_high"))
                error_pct = seen.value and 100 * (predicted[name] / seen.value - 1)
                rows.append([arm.mode, f"{rate:g}", met, name, *foreseen, *seen, error_pct])
    header = ["mode", "requests/s", "SLO met", "figure", "predicted", "low", "high"]
    print_table([*header, "measured", "low", "high", "error %"], rows, decimals=1)
    tails = [(row[4], row[7]) for row in rows if row[3] == "ttft_tail_ms" and row[7]]
    if not tails:
        sys.exit("No tail was measured, so there is no ratio.")
    print_ratio(*zip(*tails, strict=True))


def main():
    study = sys.argv[1] if sys.argv[1:] else measure(modes=[*TENANTS], rates=MEASURED_RATES)
    predictions = {}
    for mode, tenants in TENANTS.items():
        capacity = tenants * predict(study, mode, BETWEEN)["capacity_per_replica"]
        rates = sorted({BETWEEN, int(100 * capacity) / 100} - {*MEASURED_RATES})
        predictions[mode] = {rate: predict(study, mode, rate) for rate in rates}
    print(json.dumps(predictions, indent=2), flush=True)
    arms = [{"mode": mode, "name": mode, "rates": [*own]} for mode, own in predictions.items()]
    # Another seed, so that the arrivals and the prompts are new too.
    compare(measure(arms=arms, seed=7), predictions)


if __name__ == "__main__":
    main()
