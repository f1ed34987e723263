"""The trials that a row of a fault table counts. Their numbers are arbitrary."""

from collections import Counter

from cotenant.exchange.entries import Row, Trial
from cotenant.exchange.table_cells import Cells
from cotenant.spec.faults import FAULTS, VICTIM_KINDS

_VERDICTS = ("fatal", "disturbed", "slowed", "survived", "isolated")
_SAYS_NOTHING = {
    "node_fault": "a canary on another device was harmed too",
    "inconclusive": "the imported table does not count it as conclusive",
    "not_applicable": "the imported table has no trial of it",
}


def stated_trials(cells: Cells) -> list[Trial]:
    if not (fault := cells.choice("fault", FAULTS)):
        raise cells.error("it names no fault")
    case = {"fault": fault, "victim": cells.choice("victim", VICTIM_KINDS) or "loop"}
    verdicts = _verdicts(cells)
    return [
        Trial(
            case | {"trial": number, "verdict": verdict, "reason": _SAYS_NOTHING.get(verdict)},
            _neighbours(cells, verdict, is_first=number == 1),
        )
        for number, verdict in enumerate(verdicts, start=1)
    ]


def _verdicts(cells: Cells) -> list[str]:
    """The worst first."""
    trials, survived = cells.get("trials"), cells.get("survived_trials")
    if trials is None or survived is None:
        raise cells.error("a fault needs the counts trials and survived_trials")
    node_faults, conclusive = cells.get("node_fault_trials") or 0, cells.get("conclusive_trials")
    if (canaries := cells.get("canary_healthy_trials")) is not None and survived <= trials:
        # Which trials those were is not told. What harmed a canary harmed the victim, if anything.
        node_faults = trials - canaries
        survived = min(survived, canaries)
    if conclusive is None:
        conclusive = trials - node_faults
    isolated = cells.get("isolated_trials") or 0
    counts = Counter(
        fatal=conclusive - survived,
        survived=survived - isolated,
        isolated=isolated,
        node_fault=node_faults,
        inconclusive=trials - conclusive - node_faults,
    )
    if min(counts.values()) < 0:
        raise cells.error(f"its counts do not fit into {trials} trials")
    verdicts = list(counts.elements()) or ["not_applicable"]
    stated = cells.choice("verdict", (*_VERDICTS, *_SAYS_NOTHING)) or verdicts[0]
    if verdicts[0] == "survived" and stated == "isolated" and cells.get("isolated_trials") is None:
        return [stated if each == "survived" else each for each in verdicts]
    if verdicts[0] == "survived" and stated in ("disturbed", "slowed"):
        return [stated, *verdicts[1:]]
    if stated != verdicts[0]:
        raise cells.error(f"its verdict is {stated}, but its counts say {verdicts[0]}")
    return verdicts


def _neighbours(cells: Cells, verdict: str, is_first: bool) -> list[Row]:
    if verdict in _SAYS_NOTHING:
        return []
    effect = {"fatal": "died", "survived": None, "isolated": "unharmed"}.get(verdict, verdict)
    victim = {"neighbour": "victim", "role": "victim", "survived": verdict != "fatal"}
    victim["effect"] = effect
    if verdict == "fatal":
        victim |= {name: cells.get(name) for name in ("error", "error_code")}
    elif is_first:
        # The longest of all trials, so it is known of one alone.
        victim["longest_stall_ms"] = cells.get("longest_stall_ms")
    canary = {"neighbour": "canary", "role": "canary", "survived": True}
    return [victim, canary] if cells.get("canary_healthy_trials") is not None else [victim]
