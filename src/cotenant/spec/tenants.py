"""Divides a device, and the load on it, among tenants."""

import math

from pydantic import Field

from cotenant.errors import InputError
from cotenant.spec.params import EQUAL_SHARES, RunParams
from cotenant.spec.site import Device
from cotenant.spec.validation import Model

# Three shares of 1/3 must neither exceed 1 nor round down to less than a third of the cores.
_ROUNDING = 1e-9


class Portion(Model):
    """A tenant's part of the device, before a mode says what that part means."""

    name: str
    index: int
    share: float
    own_cores: list[int]
    max_concurrency: int


class Grant(Model):
    """What a mode really gives a tenant. No limit is None."""

    cores: list[int] = Field(min_length=1)
    cpu_limit_cores: float | None = None
    memory_limit_mib: int | None = None

    @property
    def usable_cores(self) -> float:
        return min(len(self.cores), self.cpu_limit_cores or math.inf)

    @property
    def threads(self) -> int:
        """One for each core that the tenant may use."""
        return math.ceil(self.usable_cores - _ROUNDING)


def split_concurrency(total: int, tenants: int) -> list[int]:
    """As even as whole numbers allow; the first tenants take the remainder."""
    each, remainder = divmod(total, tenants)
    return [each + (index < remainder) for index in range(tenants)]


def divide(device: Device, params: RunParams) -> list[Portion]:
    shares = _shares(params)
    if min(params.concurrency) < params.tenants:
        raise InputError(
            f"concurrency: {min(params.concurrency)} is a total for the device, and would leave "
            f"some of the {params.tenants} tenants idle; the lowest valid level is {params.tenants}"
        )
    busiest = split_concurrency(max(params.concurrency), params.tenants)
    portions, free_cores = [], device.cores
    for index, share in enumerate(shares):
        count = math.floor(share * len(device.cores) + _ROUNDING)
        own_cores, free_cores = free_cores[:count], free_cores[count:]
        portions.append(
            Portion(
                name=f"tenant-{index + 1}",
                index=index,
                share=share,
                own_cores=own_cores,
                max_concurrency=busiest[index],
            )
        )
    return portions


def _shares(params: RunParams) -> list[float]:
    if params.share == EQUAL_SHARES:
        return [1 / params.tenants] * params.tenants
    shares = params.share if isinstance(params.share, list) else [params.share] * params.tenants
    if (total := sum(shares)) > 1 + _ROUNDING:
        terms = " + ".join(f"{share:.10g}" for share in shares[:32])
        raise InputError(f"share: {terms} adds up to {total:.10g}, more than the whole device (1)")
    if len(shares) != params.tenants:
        raise InputError(f"share: {len(shares)} listed, but tenants is {params.tenants}")
    return shares
