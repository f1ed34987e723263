"""Derives a mode's behaviour from a study that has also measured a tenant alone."""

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
    why_set_aside,
)
from cotenant.study.verdict.arms import Arm
from cotenant.study.verdict.comparisons import Pairing
from cotenant.study.verdict.facts import THROUGHPUTS
from cotenant.study.verdict.judgement import Judgement

# MIG divides a card's memory in eighths; what an instance reports is a little less.
_MEMORY_SLICES = 8


class Memory(NamedTuple):
    """Of one GPU, during one run."""

    # In use, but within no tenant's share.
    outside_shares_mib: float
    seen_by_a_tenant_mib: float


class _Finding(NamedTuple):
    arm: Arm
    alone: Arm
    figure: str
    load: float
    pairing: Pairing

    @property
    def slowdown(self) -> float:
        return (self.arm.tenants or 1) / (self.pairing.ratio or 1)


def arms_named(judgement: Judgement, name: str) -> list[Arm]:
    """A mode's, or else one arm's."""
    arms = [
        arm
        for arm in map(succeeded, judgement.arms)
        if arm.runs and has_equal_tenants(arm.example) and not arm.is_open_loop
    ]
    of_mode = [arm for arm in arms if canonical(arm.mode) == canonical(name)]
    return of_mode or [arm for arm in arms if canonical(arm.name) == canonical(name)]


def behaviour_in(
    judgement: Judgement,
    name: str,
    modes: Mapping[str, Mode],
    memory: Mapping[UUID, Memory],
) -> Behaviour:
    """Raises InputError, with what the study lacks."""
    if not (arms := arms_named(judgement, name)):
        named = (a for a in judgement.arms if canonical(name) in map(canonical, (a.mode, a.name)))
        if ended := [run for arm in named for run in arm.runs if run.status != "succeeded"]:
            raise InputError(f"{name} has no run that succeeded: {why_set_aside(ended[0])}")
        known = ", ".join(dict.fromkeys(arm.name for arm in judgement.arms))
        raise InputError(f"it has no closed loop of {name!r:.80} with equal tenants, only {known}")
    example = arms[0].example
    labels = {"mode": name, "origin": example.origin, "device_kind": example.device_kind}
    if not (shared := [arm for arm in arms if arm.tenants != 1]):
        return Behaviour(**labels, run_ids=_run_ids(arms))
    by_count = defaultdict(list)
    for arm in shared:
        by_count[arm.tenants or 1].append(arm)
    choices = [_findings(judgement, name, own) for _, own in sorted(by_count.items())]
    worst = [max(own, key=lambda each: each.slowdown) for own in choices]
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
        # A fixed share's memory is its own.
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


def _findings(judgement: Judgement, name: str, arms: Sequence[Arm]) -> list[_Finding]:
    """One for each kind of work, at its highest sound load: a job keeps its device busy."""
    if len({arm.scenario for arm in arms}) < len(arms) or len({*map(_device, arms)}) > 1:
        names = ", ".join(dict.fromkeys(arm.name for arm in arms))
        raise InputError(f"{name} may mean any of its arms {names}; name one")
    baselines = [succeeded(arm) for arm in judgement.arms]
    found = [
        each
        for arm in arms
        for alone in baselines
        if alone.tenants == 1 and alone.scenario == arm.scenario and _is_whole(alone)
        for each in _by_falling_load(judgement, arm, alone)
    ]
    if sound := {each.alone: each for each in reversed(found) if not each.pairing.barred_by}:
        return list(sound.values())
    lack = f"throughput of {name} with {arms[0].tenants} tenants and of one tenant alone"
    if flags := sorted({flag for each in found for flag in each.pairing.barred_by}):
        raise InputError(
            f"the {lack}, at the same load per tenant, is barred by {', '.join(flags)}"
        )
    raise InputError(f"it has no {lack}, at the same load per tenant, from runs that succeeded")


def _device(arm: Arm) -> str:
    return device_of(arm.example)


def _is_whole(arm: Arm) -> bool:
    return arm.example.settings.get("share") in (None, "equal", 1) and not arm.is_open_loop


def _by_falling_load(judgement: Judgement, arm: Arm, alone: Arm) -> Iterator[_Finding]:
    """Each by the soundest kind of throughput that both have."""
    own, base = judgement.readings.of(arm), judgement.readings.of(alone)
    for load in sorted(alone.loads, reverse=True):
        for figure in THROUGHPUTS:
            series = own.get((load * (arm.tenants or 1), figure), {})
            if (pairing := Pairing.of(series, base.get((load, figure), {}))) and pairing.ratio:
                yield _Finding(arm, alone, figure, load, pairing)
                break


def _sharing(finding: _Finding, card: Device | None) -> Sharing:
    tenants, asked = finding.arm.tenants or 1, finding.arm.example.settings.get("share")
    share = asked if isinstance(asked, int | float) else 1 / tenants
    profile = card and card.mig_profile_for(share)
    taken = [each.takes_milli for each in _profiles(card) if profile and each.name == profile.name]
    reach = finding.pairing.spread and finding.pairing.spread.reach
    return Sharing(
        tenants=tenants,
        share_milli=next(iter(taken), _milli(share)),
        slowdown=finding.slowdown,
        slowdown_low=reach and finding.slowdown / reach,
        slowdown_high=reach and finding.slowdown * reach,
        load=finding.load,
    )


def _milli(share: float) -> int:
    """Rounded down, so that three thirds fit."""
    return max(1, int(WHOLE * share + ROUNDING))


def _card(arm: Arm) -> Device | None:
    product = arm.example.setup.get("gpu_product")
    names = [name for name, card in known_cards().items() if product in card["products"]]
    anonymous = {"name": "gpu", "uuid": "GPU-00000000-0000-0000-0000-000000000000"}
    return Device.parse(anonymous | {"card": names[0]}, "card") if names else None


def _profiles(card: Device | None) -> list[FixedShare]:
    """Each takes the larger of its parts of the slices and of the memory."""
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
    if mode is None or mode.shares == "any":
        return []
    least = min(each.share_milli for each in sharings)
    return [each for each in _profiles(card) if each.takes_milli >= least] or [
        FixedShare(name=f"{100 * share / WHOLE:g}%", gives_milli=share, takes_milli=share)
        for share in sorted({each.share_milli for each in sharings})
    ]


def _overhead_milli(findings: Sequence[_Finding], memory: Mapping[UUID, Memory]) -> int | None:
    """The driver's own memory is there for a tenant alone too, and is no cost of sharing."""
    found = []
    for each in findings:
        own, base = (
            [memory[run.run_id] for run in arm.runs if run.run_id in memory]
            for arm in (each.arm, each.alone)
        )
        if own and base:
            extra_mib = median(m.outside_shares_mib for m in own) - median(
                m.outside_shares_mib for m in base
            )
            found.append(max(0, extra_mib) / (each.arm.tenants or 1) / base[0].seen_by_a_tenant_mib)
    return int(WHOLE * max(found)) if found else None


def _caveats(
    name: str, choices: Sequence[Sequence[_Finding]], worst: Sequence[_Finding], mode: Mode | None
) -> list[str]:
    example = worst[0].arm.example
    loads = ", ".join(dict.fromkeys(f"{each.load:g}" for each in worst))
    caveats = [
        f"{name}'s slowdown is that of {example.settings.get('model') or 'an unnamed model'} on "
        f"{device_of(example)}, with {loads} in flight for each tenant. Other work and other "
        "devices may differ."
    ]
    for own, chosen in zip(choices, worst, strict=True):
        if len(own) > 1:
            caveats.append(
                f"{name} with {chosen.arm.tenants} tenants was measured in {len(own)} ways; the "
                f"slowest counts ({chosen.arm.scenario}), and the fastest gave "
                f"{min(each.slowdown for each in own):.2f}."
            )
    if kinds := sorted({each.figure for each in worst} - {THROUGHPUTS[0]}):
        caveats.append(f"{name}'s slowdown comes from {' and '.join(kinds)}, the best published.")
    if mode is None:
        caveats.append(f"{name} is no mode that cotenant knows, so it is taken to cap a tenant.")
    return caveats
