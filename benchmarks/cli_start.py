"""Times `cotenant --help`, `modes` and `render`, against starting Python with nothing to do.

Each is a new process, from its start to its exit. The ratio is that of the slowest command.
"""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.comparison import (
    alternate,
    command_seconds,
    print_figures,
    print_machine,
    print_ratio,
)

BASELINE = "bare Python"
COMMANDS = ("--help", "modes", "render cpu_shared", "render hami")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    program = Path(sys.executable).with_name("cotenant")
    commands = {words: [program, *words.split()] for words in COMMANDS}
    commands[BASELINE] = [sys.executable, "-c", ""]
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"COTENANT_HOME": home, "PYTHONDONTWRITEBYTECODE": ""}
        sides = {name: partial(command_seconds, each, env=env) for name, each in commands.items()}
        # Run each once untimed, so that Python writes its bytecode.
        for side in sides.values():
            side()
        print_machine()
        times = alternate(sides, rounds)
    print_figures(times, "s")
    print_ratio(max((times[words] for words in COMMANDS), key=statistics.median), times[BASELINE])


if __name__ == "__main__":
    main()
