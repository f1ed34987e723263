"""Describes an imaginary site with one GPU of a listed card, for planning without a cluster."""

import re

from cotenant.common.errors import InputError
from cotenant.common.validation import match_name
from cotenant.config.devices import known_cards
from cotenant.config.site import EXAMPLE_SITES, Site

_PLACEHOLDER_UUID = "GPU-00000000-0000-0000-0000-000000000000"


def card_name(spelling: str) -> str:
    """Return the name in `cards.yaml` of a card that is given by that name or a product's name.

    Case, punctuation and the maker's name are ignored, so a node's label names its card too.
    """
    cards, wanted = known_cards(), _words(spelling)
    for name, card in cards.items():
        if "".join(wanted) in ("".join(_words(each)) for each in (name, *card["products"])):
            return name
    alike = [name for name in cards if wanted and _words(name)[0] == wanted[0]]
    if len(alike) > 1:
        raise InputError(f"card: {spelling!r:.80} is not exact; choose one of {', '.join(alike)}")
    return match_name("card", spelling, cards)


def site_for_card(card: str) -> Site:
    """Return an example site with one GPU of this card. Nothing can run there.

    To plan a run on it, give `plan_run` the result of `Catalogue.with_site`, and the site's name.
    """
    name = card_name(card)
    content = {
        "name": EXAMPLE_SITES["gpu"],
        "description": f"An imaginary node with one {name}.",
        "namespace": "cotenant",
        "node": "example-gpu-node",
        "devices": [{"name": name, "card": name, "uuid": _PLACEHOLDER_UUID}],
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    }
    return Site.parse(content, f"the card {name}")


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", name.lower())
    return [word for word in words if word not in ("nvidia", "tesla")]
