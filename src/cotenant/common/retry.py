"""Retries a call during an outage, and waits for a condition."""

import logging
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tenacity

P = ParamSpec("P")
T = TypeVar("T")
logger = logging.getLogger(__name__)


def with_retry(
    call: Callable[P, T], outage: type[Exception], retry_timeout_s: float
) -> Callable[P, T]:
    """Wrap `call` so that it is retried on an `outage` error, for up to `retry_timeout_s`.

    The pause doubles from 0.5 s to 4 s. The last error is raised when the time is up.
    """
    return tenacity.retry(
        retry=tenacity.retry_if_exception_type(outage),
        wait=tenacity.wait_exponential(multiplier=0.5, max=4),
        stop=tenacity.stop_after_delay(retry_timeout_s),
        before_sleep=tenacity.before_sleep_log(logger, logging.WARNING),
        reraise=True,
    )(call)


def wait_until(condition: Callable[[], T | None], timeout_s: float, poll_s: float) -> T | None:
    """Call `condition` until it returns a true value, and return that value.

    Return None if `timeout_s` seconds pass first. The condition is always tried at least once, and
    it may raise an error to end the wait early.
    """
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() >= deadline:
            return None
        time.sleep(poll_s)
    return value
