"""Reads the hourly prices of devices, and finds the one that applies to each kind."""

import math
from collections.abc import Collection, Sequence

from cotenant.common.errors import InputError
from cotenant.common.tables.sheets import column_key


class Prices:
    """The hourly price of each kind of device, from the option `--price-per-hour`."""

    def __init__(self, given: Sequence[str] = ()) -> None:
        """Parse prices. Each is a number, or NAME=NUMBER with words of a device's name."""
        self._named: dict[str, float] = {}
        for each in given:
            name, _, amount = each.rpartition("=")
            if (name := column_key(name)) in self._named:
                raise InputError(f"--price-per-hour: {name or 'a plain price'} is given twice")
            self._named[name] = _amount(amount)

    def check(self, devices: Collection[str], others: Collection[str] = ()) -> None:
        """Raise InputError if a price matches several device types, or a name matches none.

        `others` are devices that may have a price, but that no plan will use.
        """
        listed = "; ".join(sorted({*devices, *others}))
        for name in self._named:
            priced = [device for device in devices if self._name_for(device) == name]
            if len(priced) > 1:
                raise InputError(
                    f"--price-per-hour: give each device its own, as NAME=PRICE, or choose a "
                    f"--study or --site. The devices are: {listed}"
                )
            if name and not priced and name not in map(self._name_for, others):
                raise InputError(f"--price-per-hour: no device is {name!r:.80}. They are: {listed}")

    def of(self, device: str, stored: float | None) -> float | None:
        """Return the hourly price of a kind of device, or None if it has none.

        If the user gave no prices at all, it is the price that was `stored` with its runs.
        """
        if not self._named:
            return stored or None
        name = self._name_for(device)
        return None if name is None else self._named[name]

    def _name_for(self, device: str) -> str | None:
        """Return the longest NAME of the NAME=PRICE options that occurs in a device's name.

        Only whole words match, so that A10 does not match an A100.
        """
        names = (
            name for name in self._named if f"_{name}_" in f"_{column_key(device)}_" or not name
        )
        return max(names, key=len, default=None)


def _amount(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 < amount <= 1e7:
        raise InputError(
            f"--price-per-hour: expected a number above 0, such as 2.5; got {text!r:.80}"
        )
    return amount
