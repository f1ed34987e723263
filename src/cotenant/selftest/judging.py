"""Lists every assumption that cotenant makes of a GPU, with what a recorded result says of it."""

from functools import partial
from pathlib import Path

import msgspec

from cotenant.common.errors import CotenantError, InputError
from cotenant.selftest import card_checks, load_checks, sharing_checks
from cotenant.selftest.assumptions import Assumption, Seen, assume
from cotenant.selftest.recorder.sharing import CONFIGURATIONS
from cotenant.selftest.result import Result, read_result


def judge_file(path: Path) -> tuple[Result, list[Assumption]]:
    result = read_result(path)
    try:
        return result, _judge(result)
    except (CotenantError, ArithmeticError, LookupError, ValueError, msgspec.MsgspecError) as error:
        # The run's own checks trust their input, which a file from a stranger does not deserve.
        raise InputError(f"{path} holds values that cannot be judged: {error}") from None


def _judge(result: Result) -> list[Assumption]:
    def runs(stage: str, what: str) -> Assumption:
        return assume(f"{stage}.runs", what, partial(_ran, result, stage))

    listed = [
        runs("inventory", "the program of `discover` ends in time"),
        *card_checks.of_the_card(result),
        runs("collector", "the collector and the probe start"),
        *load_checks.of_the_collector(result),
        *sharing_checks.of_the_tenants(result),
    ]
    for name in CONFIGURATIONS:
        listed.append(runs(name, "two tenants start, compute right results, and end in time"))
        listed += sharing_checks.of_a_configuration(result, name)
    return [
        *listed,
        runs("stress", "the stress programs start and stop in time"),
        *load_checks.of_the_stress(result),
        runs("copies", "the copy probe ends in time"),
        *load_checks.of_the_copies(result),
        runs("afterwards", "NVML still answers"),
        *card_checks.afterwards(result),
    ]


def _ran(result: Result, name: str) -> Seen:
    stage = result.stage(name)
    if stage.status == "failed":
        return Seen(False, stage.error or "it failed")
    if stage.status != "done":
        raise stage.not_reached()
    return Seen(True, f"it took {stage.seconds:.1f} s")
