"""Measures the coverage of intervals and the error rate of verdicts, in simulated studies."""

from cotenant.reporting.formats import print_table
from tests.support.simulated_studies import called_different_pct, coverage_pct

STUDIES = 2000


def main() -> None:
    rows = [
        [
            rounds,
            coverage_pct(STUDIES, rounds),
            coverage_pct(STUDIES, rounds, spreads=[0.01, 0.1], heavy_tails=True),
            called_different_pct(STUDIES, rounds, [1, 1, 1, 1]),
            called_different_pct(STUDIES // 4, rounds, [1, 1, 1, 1.3]),
        ]
        for rounds in (2, 3, 5, 10)
    ]
    columns = ["rounds", "covered, %", "with rough noise", "false alarm, %", "30% found, %"]
    print_table(columns, rows, decimals=1)


if __name__ == "__main__":
    main()
