"""Feeds corrupted samples to a parser, which must give a valid result or a `CotenantError`."""

import dataclasses
import math
import re
import signal
import traceback
from contextlib import contextmanager, suppress
from random import Random

import msgspec
import numpy as np
from pydantic import BaseModel

from cotenant.common.errors import CotenantError

# This limit only catches a parser that never ends: a case takes milliseconds.
CPU_LIMIT_S = 10
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Fuzzer:
    def __init__(self, effort, seed):
        self._effort, self._seed = effort, seed

    def cases(self, count, attempt):
        """Call `attempt` with a seeded `Random` for each case, and fail on unexpected errors.

        The number of cases is `count` times the effort. Each failing source line is reported once.
        """
        failures = {}
        for number in range(count * self._effort):
            try:
                with _cpu_time_limit(), suppress(CotenantError):
                    attempt(Random(f"{self._seed}/{number}"))
            except Exception as error:  # noqa: BLE001 - any other error is a finding.
                frames = traceback.extract_tb(error.__traceback__)
                ours = [each for each in frames if "/src/cotenant/" in each.filename] or frames
                place = f"{ours[-1].filename}:{ours[-1].lineno}: {type(error).__name__}"
                failures.setdefault(place, f"{place} in case {number}: {error!s:.200}")
        assert not failures, "\n".join(failures.values())


def assert_storable(result, where="the result"):
    """Check recursively that the warehouse could store `result`.

    Postgres accepts no NUL, lone surrogate or integer beyond 64 bits, and JSON has no NaN.
    """
    if isinstance(result, str):
        assert not _UNSTORABLE.search(result), f"{where} is {result!a:.80}"
    elif isinstance(result, float):
        assert math.isfinite(result), f"{where} is {result}"
    elif isinstance(result, int):
        assert -(2**63) <= result < 2**63, f"{where} is past 64 bits"
    elif isinstance(result, np.ndarray) and result.dtype.kind == "f":
        assert not np.isinf(result).any(), f"{where} is infinite"
    else:
        for name, part in _parts(result):
            assert_storable(name, f"a key of {where}")
            assert_storable(part, f"{where[-60:]}.{name}")


def _parts(result):
    if isinstance(result, msgspec.Struct):
        return msgspec.structs.asdict(result).items()
    if dataclasses.is_dataclass(result) or isinstance(result, BaseModel):
        return vars(result).items()
    if isinstance(result, dict) or hasattr(result, "_asdict"):
        return (result if isinstance(result, dict) else result._asdict()).items()
    return enumerate(result) if isinstance(result, list | tuple | set | np.ndarray) else ()


@contextmanager
def _cpu_time_limit():
    def give_up(*_):
        raise RuntimeError(f"it had not ended after {CPU_LIMIT_S} s")

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
