"""The mode and the kind of device of results that do not state them."""

from collections.abc import Iterable
from functools import cache

from cotenant.analysis.sheets import column_key
from cotenant.exchange.columns import MODE_OF_ARM
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.templates import Mode

ASSUMED_GPU = "nothing says on what it ran, so it is labelled gpu; if not, give --device-kind cpu"


def mode_of(name: str) -> str:
    """Ours, where the name plainly means one; or else the name itself."""
    key = column_key(name)
    return key if key in _device_kinds() else MODE_OF_ARM.get(key, name)


def device_kind_among(modes: Iterable[str]) -> str | None:
    kinds = {_device_kinds().get(mode) for mode in modes} - {None}
    return kinds.pop() if len(kinds) == 1 else None


@cache
def _device_kinds() -> dict[str, str]:
    return {mode.name: mode.device_kind for mode in Catalogue().readable(Mode)}
