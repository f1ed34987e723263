"""Measures how long `cotenant demo` takes from a new home, with its downloads cached.

It has no baseline, so the last line is its ratio to the five minutes that it may take.
"""

import argparse

from benchmarks.comparison import print_figures, print_machine, print_ratio, say, seconds
from benchmarks.own_stack import new_home

LIMIT_S = 300


def demo_seconds() -> float:
    with new_home() as stack:
        return seconds(lambda: say(stack.command("demo", "--cpu").stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    with new_home() as stack:
        say("filling the cache")
        stack.command("up")
    print_machine()
    taken = [demo_seconds() for _ in range(rounds)]
    print_figures({"demo": taken}, "s")
    print_ratio(taken, [LIMIT_S])


if __name__ == "__main__":
    main()
