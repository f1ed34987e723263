"""Shows which services share each card of a fleet, in the terminal and on the page."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cotenant.planning.sizing.rows import FleetRow, GroupRow, InstanceRow
from cotenant.reporting.formats import NumberText, print_table
from cotenant.study.verdict.facts import LATENCY_LABELS

MAX_CARDS_SHOWN = 40


class DistinctCard(NamedTuple):
    """The instances on one card of a layout, and how many cards hold the same."""

    instances: Sequence[InstanceRow]
    cards: int


class ServiceLimit(NamedTuple):
    """One limit of a service's SLO, beside the latency that verified it, if it has been run."""

    service: str
    metric: str
    limit_ms: float
    verified_ms: float | None


def distinct_cards(fleet: FleetRow) -> list[DistinctCard]:
    """Return each distinct card of a fleet's layout once. A plan of an earlier version has none."""
    examples, counts = {}, Counter[str]()
    for instances in fleet.get("layout") or ():
        key = repr([{**each, "copy": None} for each in instances])
        examples[key] = instances
        counts[key] += 1
    return [DistinctCard(examples[key], count) for key, count in counts.items()]


def describe_part(instance: InstanceRow) -> str:
    """Say what part of its card an instance has, such as "2g.20gb, batch 8, 2 processes"."""
    words = [instance["mig_profile"] or f"{100 * instance['share']:.3g}%"]
    if instance["batch"]:
        words.append(f"batch {instance['batch']}")
    if (instance["processes"] or 1) > 1:
        words.append(f"{instance['processes']} processes")
    return ", ".join(words)


def service_limits(groups: Sequence[GroupRow]) -> list[ServiceLimit]:
    """Return the limits of the services of a packed fleet. A way of equal tenants has none."""
    return [
        ServiceLimit(service, f"{label} p{group['slo_percentile']:g}", limit, verified)
        for group in groups
        if (service := group.get("service"))
        for name, label in LATENCY_LABELS.items()
        if isinstance(limit := group.get(f"slo_{name}_ms"), int | float) and limit
        for found in [group.get(f"verified_{name}_ms")]
        for verified in [found if isinstance(found, int | float) else None]
    ]


def print_layout(fleet: FleetRow, groups: Sequence[GroupRow]) -> None:
    """Print what each distinct card holds, and the latencies that have verified the fleet."""
    cards = distinct_cards(fleet)
    rows: list[list[object]] = []
    for instances, count in cards[:MAX_CARDS_SHOWN]:
        rows += [[count, "spare", *[""] * 4]] * (not instances)
        for place, each in enumerate(instances):
            card = [count, each["mode"]] if place == 0 else ["", ""]
            loads = (NumberText(f"{load:.4g}") for load in (each["load"], each["safe_load"]))
            rows.append([*card, each["service"], describe_part(each), *loads])
    if rows:
        print()
        print_table(["cards", "mode", "service", "part of the card", "load", "safe load"], rows)
    if len(cards) > MAX_CARDS_SHOWN:
        print(f"And {len(cards) - MAX_CARDS_SHOWN} more mixes, which --format json lists.")
    if limits := [each for each in service_limits(groups) if each.verified_ms is not None]:
        print()
        header = ["service", "metric", "limit, ms", "when verified, ms"]
        print_table(header, [[*each[:2], float(each[2]), each[3]] for each in limits], decimals=0)
    print()
