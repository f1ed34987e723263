"""Lists every assumption that cotenant makes of a GPU, with what a recorded result says of it."""

from functools import partial
from pathlib import Path

import msgspec

from cotenant.common.errors import CotenantError, InputError
from cotenant.selftest import card_checks, load_checks, sharing_checks
from cotenant.selftest.assumptions import Assumption, CheckResult, judge_assumption
from cotenant.selftest.recorder.sharing import CONFIGURATIONS
from cotenant.selftest.result import Result, read_result


def judge_file(path: Path) -> tuple[Result, list[Assumption]]:
    """Read a result file, and return it with the verdict on every assumption."""
    result = read_result(path)
    try:
        return result, _judge(result)
    except (CotenantError, ArithmeticError, LookupError, ValueError, msgspec.MsgspecError) as error:
        # A run's own checks trust their input, but this file may come from anyone.
        raise InputError(f"{path} holds values that cannot be judged: {error}") from None


def _judge(result: Result) -> list[Assumption]:
    def runs(stage: str, what: str) -> Assumption:
        return judge_assumption(f"{stage}.runs", what, partial(_stage_ran, result, stage))

    listed = [
        runs("inventory", "the program of `discover` ends in time"),
        *card_checks.judge_card(result),
        runs("collector", "the collector and the probe start"),
        *load_checks.judge_collector(result),
        *sharing_checks.judge_tenants(result),
    ]
    for name in CONFIGURATIONS:
        listed.append(runs(name, "two tenants start, compute right results, and end in time"))
        listed += sharing_checks.judge_configuration(result, name)
    return [
        *listed,
        runs("stress", "the stress programs start and stop in time"),
        *load_checks.judge_stress(result),
        runs("copies", "the copy probe ends in time"),
        *load_checks.judge_copies(result),
        runs("afterwards", "NVML still answers"),
        *card_checks.judge_aftermath(result),
    ]


def _stage_ran(result: Result, name: str) -> CheckResult:
    stage = result.stage(name)
    if stage.status == "failed":
        return CheckResult(False, stage.error or "it failed")
    if stage.status != "done":
        raise stage.not_reached()
    return CheckResult(True, f"it took {stage.seconds:.1f} s")
