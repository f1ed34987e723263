"""The README's commands change nothing that belongs to others. A function stands in for kubectl."""

import re
import subprocess

import pytest

from tests.support.planned_mixes import files_of, usual_plan


def changes(mode, word, answers):
    """Run the README's block with this word, and return the verbs of the commands that change."""
    blocks = re.findall(r"(?:^    .*\n)+", files_of(*usual_plan(mode, 3)).files["README.md"], re.M)
    [block] = (each for each in blocks if word in each)
    kubectl = f'kubectl() {{ case "$*" in {answers} apply*|patch*) echo "did $1";; esac; }}'
    ended = subprocess.run(["sh", "-c", f"{kubectl}\n{block}"], capture_output=True, text=True)
    assert not ended.stderr
    return re.findall(r"did (\w+)", ended.stdout)


@pytest.mark.parametrize(
    ("mode", "answers", "verbs"),
    [
        ("mig", "", ["apply", "patch"]),
        ("mig", "get?nodes*) echo node/other;;", []),
        ("mig", "get*) false;;", []),
        ("time_slicing", "", ["apply", "patch"]),
        ("time_slicing", "get?nodes*) echo node/other;;", []),
        ("time_slicing", "get?clusterpolicy*) echo any;;", []),
    ],
)
def test_the_operator_keeps_a_config_map_that_other_nodes_use(mode, answers, verbs):
    assert changes(mode, "clusterpolicy", answers) == verbs


@pytest.mark.parametrize(
    ("mode", "answers", "applied"),
    [
        ("hami", "", 1),
        ("hami", "create*) false;;", 0),
        ("mps", "", 3),
        ("mps", "create*) false;;", 0),
        ("mps", "*wait*) false;;", 2),
    ],
)
def test_nothing_is_applied_over_other_objects_or_after_a_failed_start(mode, answers, applied):
    assert changes(mode, "apply -k .", answers) == ["apply"] * applied
