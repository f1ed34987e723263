"""Times `plan fit` on five models of the hub, against `render`, which reads them one by one.

Each is a new process with an empty cache, so it asks the hub for everything. The ratio is that of
the answer that takes the longest, in which the models do not fit and other cards are tried.
"""

import argparse
import os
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

MODELS = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "openai/whisper-tiny",
)


def cold_seconds(words: list[str]) -> float:
    with tempfile.TemporaryDirectory() as home:
        env = {"COTENANT_HOME": home, "XDG_CACHE_HOME": home, "PYTHONDONTWRITEBYTECODE": ""}
        program = Path(sys.executable).with_name("cotenant")
        return command_seconds([program, *words], env=os.environ | env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    fit = ["plan", "fit", *arguments.models, "--card"]
    commands = {
        "fits": [*fit, "h200"],
        "does not fit": [*fit, "t4", "--concurrency", "128"],
        "render": ["render", "time_slicing", "--set", f"services=[{', '.join(arguments.models)}]"],
    }
    sides = {name: partial(cold_seconds, words) for name, words in commands.items()}
    sides["fits"]()  # Python writes its bytecode.
    print_machine()
    times = alternate(sides, arguments.rounds)
    print_figures(times, "s")
    print_ratio(times["does not fit"], times["render"])


if __name__ == "__main__":
    main()
