"""Derives a sharing mode's slowdown and memory overhead from a study, for the simulators.

The study must also have measured one tenant alone on the device, as the reference.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple
from uuid import UUID

from cotenant.common.errors import InputError
from cotenant.common.validation import canonical
from cotenant.config.devices import ROUNDING, Device, known_cards
from cotenant.config.templates import Mode
from cotenant.planning.behaviour import WHOLE, Behaviour, FixedShare, Sharing
from cotenant.planning.sizing.configurations import (
    device_of,
    has_equal_tenants,
    succeeded,
    why_not_for_planning,
    why_set_aside,
)
from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.comparisons import Pairing
from cotenant.study.verdict.facts import THROUGHPUTS
from cotenant.study.verdict.judgement import Judgement
from cotenant.study.verdict.wording import causes

# MIG divides a card's memory in eighths; what an instance reports is a little less.
_MEMORY_SLICES = 8


class MemoryUse(NamedTuple):
    """One GPU's memory during a run: the MiB used outside all shares, and the MiB a tenant sees."""

    # The memory that was in use, but within no tenant's share.
    outside_shares_mib: float
    seen_by_a_tenant_mib: float


class _Slowdown(NamedTuple):
    """The throughput of tenants that share a device, paired with that of one tenant alone.

    Both were measured at the same load per tenant.
    """

    arm: Arm
    alone: Arm
    figure: str
    load: float
    pairing: Pairing

    @property
    def factor(self) -> float:
        """How many times slower a tenant is than it would be alone."""
        return (self.arm.tenants or 1) / (self.pairing.ratio or 1)


def _arms_named(judgement: Judgement, name: str) -> list[Arm]:
    """Return a study's configurations by their mode, or else by their own name.

    Only successful runs with a fixed concurrency and equal tenants count.
    """
    arms = [
        arm
        for arm in map(succeeded, judgement.arms)
        if arm.runs and has_equal_tenants(arm.example) and not arm.is_open_loop
        if not why_not_for_planning(arm.runs[0])
    ]
    of_mode = [arm for arm in arms if canonical(arm.mode) == canonical(name)]
    return of_mode or [arm for arm in arms if canonical(arm.name) == canonical(name)]


def behaviour_in(
    judgement: Judgement,
    name: str,
    modes: Mapping[str, Mode],
    memory: Mapping[UUID, MemoryUse],
) -> Behaviour:
    """Derive a sharing mode's slowdown, share sizes and memory overhead from a study.

    `name` is a mode, or one arm of the study. It raises InputError, saying what is missing, if the
    study lacks the runs for this.
    """
    if not (arms := _arms_named(judgement, name)):
        named = [a for a in judgement.arms if canonical(name) in map(canonical, (a.mode, a.name))]
        if why := next(
            filter(None, (why_not_for_planning(r) for a in named for r in a.runs)), None
        ):
            raise InputError(f"{name} cannot be simulated from this run: {why}")
        if unfinished := [run for arm in named for run in arm.runs if run.status != "succeeded"]:
            raise InputError(f"{name} has no run that succeeded: {why_set_aside(unfinished[0])}")
        known = ", ".join(dict.fromkeys(arm.name for arm in judgement.arms))
        raise InputError(f"it has no closed loop of {name!r:.80} with equal tenants, only {known}")
    example = arms[0].example
    labels = {"mode": name, "origin": example.origin, "device_kind": example.device_kind}
    if not (shared := [arm for arm in arms if arm.tenants != 1]):
        return Behaviour(**labels, run_ids=_run_ids(arms))
    by_count = defaultdict(list)
    for arm in shared:
        by_count[arm.tenants or 1].append(arm)
    choices = [_slowdowns(judgement, name, alike) for _, alike in sorted(by_count.items())]
    worst = [max(alike, key=lambda each: each.factor) for alike in choices]
    mode = modes.get(example.mode)
    card = _card(worst[0].arm) if mode and mode.shares == "mig_profiles" else None
    sharings = [_sharing(each, card) for each in worst]
    fixed = _fixed_shares(mode, card, sharings)
    return Behaviour(
        **labels,
        run_ids=_run_ids([arm for each in worst for arm in (each.arm, each.alone)]),
        sharings=sharings,
        is_capped=mode is None or _caps_compute(mode, example.settings),
        fixed_shares=fixed,
        # A fixed share has its own memory, so it needs no allowance for overhead.
        overhead_milli=None if fixed else _overhead_milli(worst, memory),
        caveats=_caveats(name, choices, worst, mode),
    )


def _caps_compute(mode: Mode, settings: Mapping[str, object]) -> bool:
    """Return whether a tenant's compute was capped in a run with these settings."""
    for name, option in mode.options.items():
        if option.caps_compute:
            return bool(settings.get(name, option.default))
    return mode.compute_share == "ceiling"


def _run_ids(arms: Sequence[Arm]) -> list[str]:
    return list(dict.fromkeys(str(run.run_id) for arm in arms for run in arm.runs))


def _slowdowns(judgement: Judgement, name: str, arms: Sequence[Arm]) -> list[_Slowdown]:
    """Return how much sharing slows a tenant, once for each workload that the arms served.

    Each is taken at the highest load that the audit has not excluded, because a simulated job keeps
    its device busy. It raises InputError if there is none, or if `name` is ambiguous.
    """
    if len({arm.scenario for arm in arms}) < len(arms) or len({*map(_device, arms)}) > 1:
        names = ", ".join(dict.fromkeys(arm.name for arm in arms))
        raise InputError(f"{name} may mean any of its arms {names}; name one")
    baselines = [succeeded(arm) for arm in judgement.whole_arms]
    found = [
        each
        for arm in arms
        for alone in baselines
        if alone.tenants == 1 and alone.scenario == arm.scenario and _is_whole(alone)
        for each in _by_falling_load(judgement, arm, alone)
    ]
    if usable := {each.alone: each for each in reversed(found) if not each.pairing.barred_by}:
        return list(usable.values())
    lack = f"throughput of {name} with {arms[0].tenants} tenants and of one tenant alone"
    if flags := sorted({flag for each in found for flag in each.pairing.barred_by}):
        raise InputError(
            f"the {lack}, at the same load per tenant, is excluded because {causes(flags)}"
        )
    raise InputError(f"it has no {lack}, at the same load per tenant, from runs that succeeded")


def _device(arm: Arm) -> str:
    return device_of(arm.example)


def _is_whole(arm: Arm) -> bool:
    """Tell whether an arm ran a closed loop with no reduced share of its device."""
    return arm.example.settings.get("share") in (None, "equal", 1) and not arm.is_open_loop


def _by_falling_load(judgement: Judgement, arm: Arm, alone: Arm) -> Iterator[_Slowdown]:
    """Yield a configuration's slowdown against a lone tenant at the same load per tenant.

    The highest load comes first. Each uses the first of `THROUGHPUTS` that both sides have.
    """
    shared, base = judgement.readings.of(arm), judgement.readings.of(alone)
    for load in sorted(alone.loads, reverse=True):
        for figure in THROUGHPUTS:
            series = shared.get((load * (arm.tenants or 1), figure), {})
            if (pairing := Pairing.of(series, base.get((load, figure), {}))) and pairing.ratio:
                yield _Slowdown(arm, alone, figure, load, pairing)
                break


def _sharing(slowdown: _Slowdown, card: Device | None) -> Sharing:
    tenants, asked = slowdown.arm.tenants or 1, slowdown.arm.example.settings.get("share")
    share = asked if isinstance(asked, int | float) else 1 / tenants
    profile = card and card.mig_profile_for(share)
    taken = [each.takes_milli for each in _profiles(card) if profile and each.name == profile.name]
    ratios = slowdown.pairing.ratio_interval
    return Sharing(
        tenants=tenants,
        share_milli=next(iter(taken), _milli(share)),
        slowdown=slowdown.factor,
        slowdown_low=tenants / ratios[1] if ratios else None,
        slowdown_high=tenants / ratios[0] if ratios else None,
        load=slowdown.load,
    )


def _milli(share: float) -> int:
    """Return a share in thousandths, rounded down so that three thirds fit on a device."""
    return max(1, int(WHOLE * share + ROUNDING))


def _card(arm: Arm) -> Device | None:
    """Return the description of the GPU model that an arm ran on, or None if it is unknown."""
    product = arm.example.setup.get("gpu_product")
    names = [name for name, card in known_cards().items() if product in card["products"]]
    anonymous = {"name": "gpu", "uuid": "GPU-00000000-0000-0000-0000-000000000000"}
    return Device.parse(anonymous | {"card": names[0]}, "card") if names else None


def _profiles(card: Device | None) -> list[FixedShare]:
    """Return a GPU model's MIG profiles as fixed shares of the device.

    A profile uses up the larger of its fraction of the compute slices and that of the memory.
    """
    if card is None:
        return []
    slices = max((profile.slices for profile in card.mig_profiles), default=1)
    shares = []
    for profile in card.mig_profiles:
        memory = round(_MEMORY_SLICES * profile.memory_mib / card.memory_mib) / _MEMORY_SLICES
        takes = _milli(max(memory, profile.slices / slices))
        shares.append(FixedShare(name=profile.name, gives_milli=_milli(memory), takes_milli=takes))
    return shares


def _fixed_shares(
    mode: Mode | None, card: Device | None, sharings: Sequence[Sharing]
) -> list[FixedShare]:
    """Return the share sizes that a mode offers, or an empty list if it can give any size.

    Sizes below the smallest one measured are left out, since their speed is not known.
    """
    if mode is None or mode.shares == "any":
        return []
    least = min(each.share_milli for each in sharings)
    return [each for each in _profiles(card) if each.takes_milli >= least] or [
        FixedShare(name=f"{100 * share / WHOLE:g}%", gives_milli=share, takes_milli=share)
        for share in sorted({each.share_milli for each in sharings})
    ]


def _overhead_milli(slowdowns: Sequence[_Slowdown], memory: Mapping[UUID, MemoryUse]) -> int | None:
    """Return the memory that sharing costs each tenant, in thousandths of a device.

    The driver's memory is subtracted, since a lone tenant has it too. None means it was not
    measured.
    """
    overheads = []
    for each in slowdowns:
        shared, base = (
            [memory[run.run_id] for run in arm.runs if run.run_id in memory]
            for arm in (each.arm, each.alone)
        )
        if shared and base:
            extra_mib = median(m.outside_shares_mib for m in shared) - median(
                m.outside_shares_mib for m in base
            )
            overheads.append(
                max(0, extra_mib) / (each.arm.tenants or 1) / base[0].seen_by_a_tenant_mib
            )
    return int(WHOLE * max(overheads)) if overheads else None


def _caveats(
    name: str, choices: Sequence[Sequence[_Slowdown]], worst: Sequence[_Slowdown], mode: Mode | None
) -> list[str]:
    example = worst[0].arm.example
    loads = ", ".join(dict.fromkeys(f"{each.load:g}" for each in worst))
    caveats = [
        f"{name}'s slowdown is that of {example.settings.get('model') or 'an unnamed model'} on "
        f"{device_of(example)}, with {loads} in flight for each tenant. Other work and other "
        "devices may differ."
    ]
    for alternatives, chosen in zip(choices, worst, strict=True):
        if len(alternatives) > 1:
            caveats.append(
                f"{name} with {chosen.arm.tenants} tenants was measured in {len(alternatives)} "
                f"ways; the slowest counts ({chosen.arm.scenario}), and the fastest gave "
                f"{min(each.factor for each in alternatives):.2f}."
            )
    if kinds := sorted({each.figure for each in worst} - {THROUGHPUTS[0]}):
        caveats.append(f"{name}'s slowdown comes from {' and '.join(kinds)}, the best published.")
    if mode is None:
        caveats.append(f"{name} is no mode that cotenant knows, so it is taken to cap a tenant.")
    return caveats
