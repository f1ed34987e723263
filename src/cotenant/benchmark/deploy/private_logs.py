"""Keeps a user's own prompts out of the pods' logs that a run stores or quotes."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.config.prompt_files import DatasetFile, datasets_of, read_conversations
from cotenant.kube.client import Cluster
from cotenant.kube.pods import AttemptId

WITHHELD_LINE = b"[a line that quotes a private prompt is withheld]\n"
# Texts are compared in pieces of this many bytes, without their spaces and punctuation.
_PIECE_BYTES = 12
_SEPARATORS = bytes(code for code in range(128) if not chr(code).isalnum())


class PromptScreen:
    """Finds the lines of a log that quote any of some files' prompts, as they are or as JSON."""

    def __init__(self, files: Iterable[DatasetFile]) -> None:
        self._pieces: set[bytes] = set()
        for file in files:
            for each in read_conversations(file):
                said = (text for turn in each.turns for text in (*turn.texts, turn.reply))
                for text in (each.system, *said):
                    self._add(text)

    def cleaned(self, log: bytes) -> bytes:
        lines = log.splitlines(keepends=True)
        return b"".join(WITHHELD_LINE if self._quotes(line) else line for line in lines)

    def _add(self, text: str) -> None:
        is_escaped = not text.isascii() or "\n" in text
        for form in [*text.splitlines(), *[json.dumps(text)] * is_escaped]:
            letters = _letters(form.encode())
            last = len(letters) - _PIECE_BYTES
            starts = [*range(0, last, _PIECE_BYTES), last] if last >= 0 else []
            self._pieces.update(letters[at : at + _PIECE_BYTES] for at in starts)

    def _quotes(self, line: bytes) -> bool:
        letters = _letters(line)
        starts = range(len(letters) - _PIECE_BYTES + 1)
        return any(letters[at : at + _PIECE_BYTES] in self._pieces for at in starts)


def _letters(text: bytes) -> bytes:
    return text.translate(None, _SEPARATORS).lower()


class ScreenedPods(AttemptPods):
    """An attempt's pods, whose logs lack every line that quotes one of the run's prompts."""

    def __init__(
        self,
        cluster: Cluster,
        plan: RunPlan,
        attempt: AttemptId,
        log_file: Callable[[str], str],
        read_input: Callable[[str], bytes],
    ) -> None:
        """Set up access to the pods. `read_input` returns a file that was frozen with the run."""
        super().__init__(cluster, plan, attempt, log_file)
        self._read_input = read_input

    def log(self, part: str) -> bytes:
        log = super().log(part)
        return self._screen.cleaned(log) if log and datasets_of(self._plan.params) else log

    @cached_property
    def _screen(self) -> PromptScreen:
        datasets = datasets_of(self._plan.params)
        return PromptScreen(DatasetFile(e.file, self._read_input(e.file_name)) for e in datasets)
