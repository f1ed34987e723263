"""Shows which services share each card of a fleet, in the terminal and on the page."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from cotenant.planning.sizing.rows import FleetRow, GroupRow, InstanceRow
from cotenant.reporting.formats import AnyRow, NumberText, print_table
from cotenant.study.verdict.facts import LATENCY_LABELS

MAX_CARDS_SHOWN = 40


class DistinctCard(NamedTuple):
    """The instances on one card of a layout, and how many cards hold the same."""

    instances: Sequence[InstanceRow]
    cards: int


class ServiceLimit(NamedTuple):
    """One limit of a service's SLO, beside the latency that verified it."""

    service: str
    metric: str
    limit_ms: float
    verified_ms: float


def distinct_cards(fleet: FleetRow) -> list[DistinctCard]:
    """Return each distinct card of a fleet's layout once. A plan of an earlier version has none."""
    examples, counts = {}, Counter[str]()
    for instances in fleet.get("layout") or ():
        key = repr([{**each, "copy": None} for each in instances])
        examples[key] = instances
        counts[key] += 1
    return [DistinctCard(examples[key], count) for key, count in counts.items()]


def describe_card(instances: Sequence[InstanceRow], fleet: FleetRow) -> str:
    """Give a card's mode, and its device if the fleet has several kinds."""
    if not instances:
        return "spare"
    mode, device = instances[0]["mode"], instances[0]["device"]
    return mode if device == fleet["device"] else f"{mode} on {device}"


def describe_part(instance: InstanceRow) -> str:
    """Say what part of its card an instance has, such as "2g.20gb, batch 8, 2 processes"."""
    words = [instance["mig_profile"] or f"{100 * instance['share']:.3g}%"]
    if instance["batch"]:
        words.append(f"batch {instance['batch']}")
    if (instance["processes"] or 1) > 1:
        words.append(f"{instance['processes']} processes")
    return ", ".join(words)


def service_limits(groups: Sequence[GroupRow]) -> list[ServiceLimit]:
    """Return the limits that runs of a packed fleet's mixes have verified."""
    rows = cast(Sequence[AnyRow], groups)
    return [
        ServiceLimit(row["service"], f"{label} p{row['slo_percentile']:g}", limit, verified)
        for row in rows
        for name, label in LATENCY_LABELS.items()
        if (verified := row.get(f"verified_{name}_ms")) and (limit := row[f"slo_{name}_ms"])
    ]


def print_layout(fleet: FleetRow, groups: Sequence[GroupRow]) -> None:
    """Print what each distinct card holds, and the latencies that have verified the fleet."""
    cards = distinct_cards(fleet)
    rows: list[list[object]] = []
    for instances, count in cards[:MAX_CARDS_SHOWN]:
        rows += [[count, "spare", *[""] * 4]] * (not instances)
        for place, each in enumerate(instances):
            card = [count, describe_card(instances, fleet)] if place == 0 else ["", ""]
            loads = (NumberText(f"{load:.4g}") for load in (each["load"], each["safe_load"]))
            rows.append([*card, each["service"], describe_part(each), *loads])
    if rows:
        print()
        print_table(["cards", "mode", "service", "part of the card", "load", "safe load"], rows)
    if len(cards) > MAX_CARDS_SHOWN:
        print(f"And {len(cards) - MAX_CARDS_SHOWN} more, which --format json lists.")
    if limits := service_limits(groups):
        print()
        header = ["service", "metric", "limit, ms", "when verified, ms"]
        print_table(header, [[*each[:2], float(each[2]), each[3]] for each in limits], decimals=0)
    print()
