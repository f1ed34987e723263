"""Counts a job's steps from what it prints.

A log has many counters: those of training, evaluation, downloads and checkpoints. Adding two of
them would overstate the job's speed, so only one is followed.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

_NUMBER = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?![\w%]|[.,:]\d)"
# Such as `step 12`, `iter=12/500` and `{'global_step': 12}`, but not `max_step=9` or `ms/step 12`.
_NAMED = re.compile(
    r"(?<![\w/-])(?<!per )(?:global_|train[_/])?(?:step|iter|iteration)\b"
    rf"""["']?\s{{0,9}}[:=#]?\s{{0,9}}\[?\s{{0,9}}{_NUMBER}(?:\s?/\s{{0,9}}{_NUMBER})?""",
    re.IGNORECASE,
)
# Such as tqdm's `Epoch 1:  2%|#   | 12/500 [`, or `12it [` where it knows no total.
_BAR = re.compile(
    r"(?:^|[|%])\s{0,9}(\d{1,15})/(\d{1,15})(?![\w./])|(?<!\S)(\d{1,15})(?:it|step|batch) \["
)
_BAR_TIME = re.compile(r" \[\d+:\d\d")
_BAR_UNIT = re.compile(r", +[\d.?]+ ?(?:s/([A-Za-z]+)|([A-Za-z]+)/s)")
_STEP_UNITS = ("it", "iter", "iters", "step", "steps", "batch", "batches")
_WORD = re.compile(r"(?<![a-z\d])(?!nan|inf\b)[a-z]{2,}(?![a-z\d])")
_EVALUATION = re.compile(r"eval|valid|val$|test|predict|infer|sanity")
_OTHER_WORK = re.compile(r"(down|up|pre)?load|fetch|sav(e|ing)|writ|checkpoint|tokeni|preproc")
_TRAINING = re.compile(r"train|epoch|step|iter|loss|batch|(fine)?tun")
_MOST_CANDIDATES = 100
# How often another counter must rise, while a finished bar stays silent, to take that bar's place.
_RISES_TO_TAKE_OVER = 3


class Reading(NamedTuple):
    """A counter's value in one line."""

    # The words before the number, and a bar's total. They tell one counter from another.
    counter: tuple[str, ...]
    value: int
    # The value at which the counter ends, such as an epoch's length.
    total: int | None = None
    is_bar: bool = False


@dataclass
class _Counter:
    """One counter of the log, added up over its restarts."""

    last: Reading
    # The steps since the first reading, and the most that one reading has added.
    steps: int = 0
    stride: int = 1
    rises: int = 0

    @property
    def unseen(self) -> int | None:
        """The steps up to the counter's end, if that is so near that they may have had no line."""
        left = self.last.total - self.last.value if self.last.total else -1
        return left if 0 <= left <= 2 * self.stride else None

    def advance(self, reading: Reading) -> int:
        """Take the counter's next value, and return how many steps that adds."""
        last = self.last
        added = reading.value - last.value
        if added >= 0:
            self.stride = max(self.stride, added)
        elif reading.value > last.value / 2:
            # A line about an earlier step, such as that of a checkpoint, is no new epoch.
            return 0
        else:
            # A named counter that starts again at 0 has done a step, and a bar has not.
            added = max((self.unseen or 0) + reading.value, 0 if reading.is_bar else 1)
        self.last, self.steps, self.rises = reading, self.steps + added, self.rises + bool(added)
        return added


class StepCounter:
    """Follows a job's lines, and keeps the number of steps that it has done in all."""

    def __init__(self, pattern: str = "") -> None:
        """Count by a regular expression whose first group is the counter, or else by the default.

        Without a group, each line that matches is one step.
        """
        self._pattern = re.compile(pattern) if pattern else None
        self._candidates: dict[tuple[str, ...], _Counter] = {}
        self._followed: _Counter | None = None
        # None until a counter has been chosen.
        self.steps: int | None = None
        # The line in which the counter was chosen.
        self.chosen_in = ""

    def read(self, line: str, is_whole: bool = True) -> None:
        """Take a line, or with `is_whole` false, as much of one as has been printed.

        A progress bar ends its line only when it starts the next, which would be a step too late.
        """
        if self._pattern and not self._pattern.groups:
            if is_whole and self._pattern.search(line):
                self.steps, self.chosen_in = (self.steps or 0) + 1, self.chosen_in or line
            return
        if self._pattern:
            found = self._pattern.search(line)
        else:
            # A bar may show a `step=` of its own after its times.
            first, second = (_BAR, _NAMED) if _BAR_TIME.search(line) else (_NAMED, _BAR)
            found = first.search(line) or second.search(line)
        if not found:
            return
        if reading := _stated(found) if self._pattern else _usual(found):
            self._take(reading, line)

    def _take(self, reading: Reading, line: str) -> None:
        followed = self._followed
        if followed and followed.last.counter == reading.counter:
            if added := followed.advance(reading):
                self.steps = (self.steps or 0) + added
                self._candidates.clear()
            return
        if len(self._candidates) >= _MOST_CANDIDATES:
            del self._candidates[next(iter(self._candidates))]
        candidate = self._candidates.setdefault(reading.counter, _Counter(reading))
        candidate.advance(reading)
        if followed is None:
            # A number that never rises, such as a printed setting, is no counter.
            if not (candidate.rises or self._pattern):
                return
            self.steps = reading.value
        else:
            # That bar may have been for preparing the data, or for an epoch of another length.
            is_finished = followed.last.is_bar and followed.unseen is not None
            is_training = _has(_TRAINING, reading.counter) or not reading.is_bar
            if not (is_finished and is_training and candidate.rises >= _RISES_TO_TAKE_OVER):
                return
            self.steps = (self.steps or 0) + candidate.steps
        self._followed, self.chosen_in = candidate, line
        self._candidates.clear()


def _stated(found: re.Match[str]) -> Reading | None:
    """Return what a workload's own pattern has matched: the counter, and perhaps its total."""
    value, total = [(text or "").replace(",", "").strip() for text in (*found.groups(), "")][:2]
    if not re.fullmatch(r"\d{1,15}", value):
        return None
    return Reading((), int(value), int(total) if re.fullmatch(r"\d{1,15}", total) else None)


def _usual(found: re.Match[str]) -> Reading | None:
    """Return the reading of a bar or a named counter, unless it counts other work than training."""
    before, after = found.string[: found.start()].lower(), found.string[found.end() :]
    words = tuple(_WORD.findall(before))
    value, *rest = (int(text.replace(",", "")) for text in found.groups() if text)
    total = rest[0] if rest else None
    if found.re is _NAMED:
        # A line may give other values first, such as the last `val_loss`. Only a label counts.
        labels = tuple(_WORD.findall(re.sub(r"""[\w/]+["']?\s?[:=]\s?-?\d""", "", before)))
        following = tuple(_WORD.findall(after.lower())[:1])
        if _has(_EVALUATION, (*labels, *following)) or _has(_OTHER_WORK, labels[-3:]):
            return None
        name = _WORD.findall(found[0].lower())
        return Reading((*labels, *name), value, total)
    unit = _BAR_UNIT.search(after)
    is_other = _has(_EVALUATION, words[:3]) or _has(_OTHER_WORK, words[:3])
    if is_other or (unit and (unit[1] or unit[2]).lower() not in _STEP_UNITS):
        return None
    if words and not _has(_TRAINING, words):
        return None
    # A title may gain words once there is a loss to show.
    return Reading((str(total), *words[:1]), value, total, is_bar=True)


def _has(pattern: re.Pattern[str], words: tuple[str, ...]) -> bool:
    return any(map(pattern.match, words))
