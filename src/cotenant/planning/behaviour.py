"""The measured cost of sharing under one mode: the shares that it gives, and its slowdown."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cotenant.common.validation import Model
from cotenant.reporting.report import cpu_caveat

# Shares are in thousandths of a device.
WHOLE = 1000
Shares = NDArray[np.int64]
Factors = NDArray[np.float64]


class Sharing(Model):
    """How many times slower a tenant is among `tenants` equal ones than alone on the device."""

    tenants: int = Field(ge=2)
    share_milli: int = Field(gt=0, le=WHOLE)
    slowdown: float = Field(gt=0)
    # The 95% interval over rounds, if there were several.
    slowdown_low: float | None = None
    slowdown_high: float | None = None
    # The requests in flight per tenant at which the slowdown was measured.
    load: float | None = None


class FixedShare(Model):
    """A share of a device that has a fixed size, such as a MIG profile.

    It gives its tenant `gives_milli` thousandths of the memory, but may use up more of the device
    than that (`takes_milli`).
    """

    name: str
    gives_milli: int = Field(gt=0, le=WHOLE)
    takes_milli: int = Field(gt=0, le=WHOLE)


class Behaviour(Model):
    """The measured slowdown, share sizes and memory overhead of a sharing mode, for simulators."""

    mode: str
    # The origin of the measurements. Whatever is computed from them is simulated.
    origin: str = "measured"
    device_kind: str = "gpu"
    run_ids: list[str] = Field(default_factory=list)
    credit: str | None = None
    # Ordered by their number of tenants. It is empty for a mode that does not share.
    sharings: list[Sharing] = Field(default_factory=list)
    # Whether a tenant is held to its share even while it has no neighbour.
    is_capped: bool = False
    # The only shares that the mode can give. It is empty if the mode can give any share.
    fixed_shares: list[FixedShare] = Field(default_factory=list)
    # Memory that each tenant costs beyond its share. None if that was not measured.
    overhead_milli: int | None = None
    caveats: list[str] = Field(default_factory=list)

    @property
    def most_tenants(self) -> int:
        """The most tenants that were measured on a device. The simulators never place more."""
        return max((each.tenants for each in self.sharings), default=1)

    def grant(self, asked_milli: Shares) -> Shares:
        """Return the thousandths of a device that each requested share uses up under this mode.

        The memory overhead is added, and the sum is rounded up to a share that the mode can give.
        Requests for 0 and 1000 are unchanged.
        """
        if not self.sharings:
            return np.where(asked_milli > 0, WHOLE, 0)
        needed = np.minimum(asked_milli + (self.overhead_milli or 0), WHOLE)
        # The speed of a smaller capped share than was measured is not known.
        least = min(each.share_milli for each in self.sharings) if self.is_capped else 0
        taken = np.full_like(needed, WHOLE) if self.fixed_shares else np.maximum(needed, least)
        for share in self.fixed_shares:
            if share.takes_milli >= least:
                fits = needed <= share.gives_milli
                taken = np.where(fits, np.minimum(taken, share.takes_milli), taken)
        return np.where(asked_milli > 0, taken, 0)

    def slowdown_by_share(self, granted_milli: Shares) -> Factors:
        """Return the slowdown that a compute cap causes at each share, even with no neighbour.

        A job's whole slowdown is this times `slowdown_by_tenants`.
        """
        if not self.is_capped:
            return np.ones(len(granted_milli))
        known = sorted((WHOLE / each.share_milli, each.slowdown) for each in self.sharings)
        parts, slowdowns = zip((1.0, 1.0), *known, strict=True)
        asked = WHOLE / np.where(granted_milli > 0, granted_milli, WHOLE)
        return np.asarray(np.interp(asked, parts, slowdowns))

    def slowdown_by_tenants(self) -> Factors:
        """Return the slowdown that neighbours cause, indexed by the tenants on a device."""
        counts = np.arange(self.most_tenants + 1)
        if self.is_capped:
            return np.ones(len(counts))
        known = ((each.tenants, each.slowdown) for each in self.sharings)
        measured, slowdowns = zip((1, 1.0), *known, strict=True)
        return np.asarray(np.interp(counts, measured, slowdowns))


def describe_behaviour(behaviour: Behaviour) -> list[str]:
    """Describe a mode's measured behaviour and its source, in sentences for a report."""
    name, kind = behaviour.mode, behaviour.device_kind.upper()
    sentences = [f"{name} rests on {behaviour.origin} {kind} runs: {', '.join(behaviour.run_ids)}."]
    if behaviour.credit:
        sentences.append(f"Figures from: {behaviour.credit}")
    if behaviour.device_kind == "cpu":
        sentences.append(cpu_caveat(f"{name} was measured on").text)
    if not behaviour.sharings:
        return [*sentences, f"{name} does not share: each request takes a whole device."]
    when = "even with no neighbour" if behaviour.is_capped else "while the neighbours are there"
    sentences += [
        f"{name} slows a job {when}: {'; '.join(map(_slowdown, behaviour.sharings))}.",
        f"{name} gets at most {behaviour.most_tenants} tenants on a device, the most measured.",
    ]
    if any((each.slowdown_high or each.slowdown) < 1 for each in behaviour.sharings):
        sentences.append(
            f"{name} ran faster than a tenant alone. Check that study before you trust it."
        )
    if behaviour.fixed_shares:
        sentences.append(f"{name} gives only: {', '.join(s.name for s in behaviour.fixed_shares)}.")
    elif behaviour.overhead_milli is None:
        sentences.append(f"{name}'s memory overhead was not measured, so none is added.")
    else:
        overhead_pct = 100 * behaviour.overhead_milli / WHOLE
        sentences.append(
            f"{name} costs each tenant {overhead_pct:g}% of the memory beyond its share."
        )
    return [*sentences, *behaviour.caveats]


def _slowdown(sharing: Sharing) -> str:
    low, high = sharing.slowdown_low, sharing.slowdown_high
    interval = f"{low:.2f} to {high:.2f}" if low and high else "no interval"
    return f"{sharing.slowdown:.2f} times with {sharing.tenants} tenants ({interval})"
