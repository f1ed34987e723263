"""How a call waits for a service that is away."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tenacity

P = ParamSpec("P")
T = TypeVar("T")
logger = logging.getLogger(__name__)


def patiently(call: Callable[P, T], outage: type[Exception], patience_s: float) -> Callable[P, T]:
    return tenacity.retry(
        retry=tenacity.retry_if_exception_type(outage),
        wait=tenacity.wait_exponential(multiplier=0.5, max=4),
        stop=tenacity.stop_after_delay(patience_s),
        before_sleep=tenacity.before_sleep_log(logger, logging.WARNING),
        reraise=True,
    )(call)
