"""Predicts ParvaGPU's MIG profiles from a few of their points, against two naive rules.

Run it with: ./run bench share-model [FILE]
Each of the eleven models is fitted alone, and scored on the points that its fit has not seen. The
last line is the mean error in throughput, in percent, from 15 points that a fixed rule chooses.
"""

import argparse
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from cotenant.common.tables.table import InputFile, Table
from cotenant.planning.sizing.profiles.share_model import SharePoint, fit_shares
from cotenant.reporting.formats import print_table

PROFILES = Path(__file__).resolve().parents[2] / "shared" / "data" / "packing" / "profiles.csv"
POINTS, SLICES = 15, 7
Profiles = Mapping[str, Sequence[SharePoint]]
# The error of a prediction and the error that its model states, in percent.
Score = tuple[float, float]


def read_profiles(path: Path) -> Profiles:
    numbers = ("mig_slices", "batch", "processes", "requests_per_s")
    table = Table(InputFile.read(path), dict.fromkeys(("model", *numbers), ()), numbers, 100_000)
    profiles = defaultdict(list)
    columns = zip(table.texts("model"), *map(table.numbers, numbers), strict=True)
    for model, slices, batch, processes, rate in columns:
        profiles[model].append(SharePoint(slices / SLICES, int(batch), int(processes), rate))
    return profiles


def spread_out(points: Sequence[SharePoint]) -> list[SharePoint]:
    """Choose 15 points by their settings alone, each the farthest from those before it."""
    settings = np.log([point[:3] for point in points])
    settings = (settings - settings.min(axis=0)) / np.ptp(settings, axis=0)
    chosen = [int(settings.sum(axis=1).argmin())]
    while len(chosen) < POINTS:
        distances = np.linalg.norm(settings[:, None] - settings[chosen], axis=2)
        chosen.append(int(distances.min(axis=1).argmax()))
    return [points[index] for index in chosen]


def scores(seen: Sequence[SharePoint], points: Sequence[SharePoint]) -> list[Score]:
    """Fit on `seen`, and score the prediction of each other point."""
    model = fit_shares(seen)
    return [(model.miss_pct(each), model.error_pct) for each in points if each not in seen]


def from_few_shares(profiles: Profiles, count: int) -> Iterator[Score]:
    """Score the shares that lie between any `count` others, at the same batch and processes."""
    for points in profiles.values():
        curves = defaultdict(list)
        for each in sorted(points):
            curves[each.batch, each.processes].append(each._replace(batch=1, processes=1))
        for curve in curves.values():
            for seen in itertools.combinations(curve, count):
                if between := [each for each in curve if seen[0] < each < seen[-1]]:
                    yield from scores(seen, between)


def from_small_grid(profiles: Profiles, slices: Sequence[int]) -> Iterator[Score]:
    """Score the other shares from a few, each at batches of 1, 4 and 16 in one process."""
    for points in profiles.values():
        grid = [each for each in points if each.processes == 1 and each.batch in (1, 4, 16)]
        yield from scores([each for each in grid if round(each.share * SLICES) in slices], grid)


def naive_errors(profiles: Profiles) -> dict[str, list[float]]:
    """Return the errors of two rules, each of which is given the measured point that it scales."""
    by_share, by_processes = [], []
    for points in profiles.values():
        rates = {each[:3]: each.throughput for each in points}
        for share, batch, processes, rate in points:
            if share < 1 and processes == 1 and (whole := rates.get((1, batch, processes))):
                by_share.append(100 * abs(share * whole / rate - 1))
            if processes > 1 and (alone := rates.get((share, batch, 1))):
                by_processes.append(100 * abs(alone / rate - 1))
    return {"naive: k slices get k/7": by_share, "naive: n processes get 1/n": by_processes}


def summary(name: str, errors: Sequence[float], stated: Sequence[float] = ()) -> list[object]:
    within = 100 * np.mean(np.less_equal(errors, stated)) if stated else None
    figures = [np.mean(errors), np.percentile(errors, 90), np.mean(stated) if stated else None]
    return [name, len(errors), *figures, within]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=PROFILES)
    parser.add_argument("--draws", type=int, default=5, help="random choices for each model")
    arguments = parser.parse_args()
    if not arguments.file.is_file():
        parser.error(f"{arguments.file} does not exist")
    profiles, draw = read_profiles(arguments.file), random.Random(0)
    by_model = {name: scores(spread_out(points), points) for name, points in profiles.items()}
    fixed = [score for found in by_model.values() for score in found]
    found = by_model | {
        f"all, {POINTS} points by the rule": fixed,
        f"all, {POINTS} points at random": [
            score
            for points in profiles.values()
            for _ in range(arguments.draws)
            for score in scores(draw.sample(points, POINTS), points)
        ],
        **{f"between {count} shares": list(from_few_shares(profiles, count)) for count in (2, 3)},
        **{
            f"slices {slices} at 3 batches": list(from_small_grid(profiles, slices))
            for slices in ([1, 7], [1, 3, 7])
        },
    }
    rows = [summary(name, *zip(*each, strict=True)) for name, each in found.items()]
    rows += [summary(name, errors) for name, errors in naive_errors(profiles).items()]
    print("Error in throughput, in percent, on imported measurements of an A100")
    print_table(["predicted", "points", "mean", "p90", "stated", "% within stated"], rows, 1)
    print(f"{math.fsum(error for error, _ in fixed) / len(fixed):.2f}")


if __name__ == "__main__":
    main()
