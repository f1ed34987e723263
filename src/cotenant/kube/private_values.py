"""What the marks of a plan stand for: put into what is sent, and taken out of what comes back."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial

from pydantic import BaseModel

from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.config.secrets import (
    ALWAYS_SECRET,
    KINDS,
    MARK,
    MARK_START,
    SHORTEST_SECRET,
    each_text,
    is_credential,
    private_values,
    with_renewals,
)
from cotenant.kube.pods import Manifest

# Kubernetes expands `$(NAME)` in these.
_EXPANDED = ("command", "args", "value")
_LONGEST_LINE_BYTES = 2**20
# A shorter number could be part of a figure that a probe prints.
_SHORTEST_SECRET_NUMBER = 20


class ValueGoneError(CotenantError):
    """A template no longer holds what it held when the plan was made."""


class PrivateValues:
    def __init__(
        self,
        plan: BaseModel | None = None,
        open_catalogue: Callable[[], Catalogue] = Catalogue,
        mask: Callable[[str], None] = lambda _: None,
        read_frozen: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """Prepare to put back the values of `plan`.

        `mask` is told each spelling of a value that must stay out of this process's log.
        `read_frozen` gives the values as they were when the plan was made. Without them, only the
        templates' files are read.
        """
        self._read_frozen = read_frozen
        self._plan, self._catalogue, self._mask = plan, cache(open_catalogue), cache(mask)

    def reveal(self, manifest: Manifest) -> Manifest:
        def revealed(key: str, text: str) -> str:
            return MARK.sub(partial(self._value, key in _EXPANDED), text)

        return dict(each_text(manifest, revealed)) if self._marks else manifest

    def conceal(self, printed: bytes) -> bytes:
        """A server may print its arguments and its environment."""
        for secret, mark in self._printable.items():
            printed = printed.replace(secret, mark)
        return printed

    def conceal_text(self, printed: str) -> str:
        return self.conceal(printed.encode(errors="replace")).decode()

    def conceal_stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """By whole lines, since a chunk may end in the middle of a value."""
        if not self._printable:
            yield from chunks
            return
        held = b""
        for chunk in chunks:
            held += chunk
            end = len(held) if len(held) > _LONGEST_LINE_BYTES else held.rfind(b"\n") + 1
            yield self.conceal(held[:end])
            held = held[end:]
        yield self.conceal(held)

    def _value(self, is_expanded: bool, found: re.Match[str]) -> str:
        if (mark := found[0]) not in self._marks:
            return mark
        if (written := self._values.get(mark)) is None:
            raise ValueGoneError(
                f"The {found['kind']} {found['name']} no longer holds the value that {mark} stands "
                "for, or cannot be read. If it has changed since this run began, trigger a new one."
            )
        value = written.replace("$", "$$") if is_expanded else written
        if len(value) >= SHORTEST_SECRET:
            for spelling in {written, value, json.dumps(value)[1:-1], repr(value)[1:-1]}:
                self._mask(spelling)
        return value

    @cached_property
    def _frozen(self) -> Mapping[str, str]:
        return self._read_frozen() if self._marks else {}

    @cached_property
    def _values(self) -> dict[str, str]:
        """The value that each mark stands for now."""
        values: dict[str, str] = {}
        for kind, name in {(mark["kind"], mark["name"]) for mark in self._marks.values()}:
            written: dict[str, str] = {}
            with suppress(CotenantError):
                written = private_values(self._catalogue().get(KINDS[kind], name))
            start = f"{MARK_START}{kind}/{name}/"
            frozen = {mark: each for mark, each in self._frozen.items() if mark.startswith(start)}
            values |= with_renewals(frozen, written) if frozen else written
        return values

    @cached_property
    def _marks(self) -> dict[str, re.Match[str]]:
        text = self._plan.model_dump_json() if self._plan else ""
        return {found[0]: found for found in MARK.finditer(text)}

    @cached_property
    def _printable(self) -> dict[bytes, bytes]:
        """The longest first, since one may hold another."""
        # Both a renewed credential and the old one, which a running pod still has.
        values = [
            each
            for each in (*self._frozen.items(), *self._values.items())
            if is_credential(each[0])
        ]
        marks = {
            spelling.encode(errors="replace"): mark.encode()
            for mark, value in values
            for secret in (value, *value.splitlines(), *ALWAYS_SECRET.findall(value))
            for spelling in (secret, json.dumps(secret)[1:-1], secret.replace("$", "$$"))
            if len(secret) >= (_SHORTEST_SECRET_NUMBER if secret.isdecimal() else SHORTEST_SECRET)
        }
        return {secret: marks[secret] for secret in sorted(marks, key=len, reverse=True)}
