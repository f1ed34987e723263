"""Checks each self-check result saved in this folder. Only results from real GPUs belong here."""

from pathlib import Path

import pytest

from cotenant.selftest.judging import judge_file
from tests.gpu.hardware import gpu_uuid

_NONE_YET = pytest.mark.skip(reason="tests/recorded has no result from a real GPU yet")
RESULTS = [
    pytest.param(path, id=path.stem) for path in sorted(Path(__file__).parent.glob("*.json"))
]


@pytest.mark.parametrize("path", RESULTS or [pytest.param(None, marks=_NONE_YET)])
def test_no_assumption_is_broken_on_a_real_gpu(path):
    result, assumptions = judge_file(path)
    assert result.uuid not in (gpu_uuid(0), gpu_uuid(1)), "it was recorded on the stand-in driver"
    assert [each for each in assumptions if each.status == "broken"] == []
    assert result.readings, "it holds no sample of a GPU"
