"""How the placement kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

from cotenant.planning.kernel_sources import checksum_beside

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The kernels allocate nothing. Without Numba's runtime they count no references to the arrays
# that they hand each other, which would cost more than their arithmetic.
_LEAN: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = _LEAN | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# As an argument's default, this is part of the cache's key.
SOURCES = checksum_beside(__file__)


def entry(function: _Function) -> _Function:
    """The only kind that Python can call."""
    return cast(_Function, njit(cache=True, **_LEAN)(function))


def kernel(function: _Function) -> _Function:
    return cast(_Function, njit(**_INNER)(function))


def inlined(function: _Function) -> _Function:
    return cast(_Function, njit(forceinline=True, **_INNER)(function))


def spliced(function: _Function) -> _Function:
    """Inlined before typing, so that all that it calls is not optimised once more for it."""
    return cast(_Function, njit(inline="always", **_INNER)(function))
