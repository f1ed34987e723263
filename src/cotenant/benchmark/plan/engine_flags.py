"""Reads a server's flags as the server does, whatever their spelling."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

from pydantic import Field

from cotenant.common.input_files import parse_mapping
from cotenant.common.paths import bundled_dir
from cotenant.common.validation import Model

# What a flag sets, which says who decides its value. `tenants.py` has the remedy for each.
Decider = Literal[
    "memory", "kv_cache", "context", "sequences", "prefix_caching", "no_prompt_cache", "execution",
    "model", "gpus", "cores", "device", "engine", "unreadable", "workload",
]  # fmt: skip
ON, OFF = "on", "off"
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:[=\s]\s*(.*))?", re.DOTALL)


class Rule(Model):
    """One flag of `engine_flags.yaml`, whose header explains the keys."""

    names: list[str] = Field(default_factory=list)
    env: list[str] = Field(default_factory=list)
    sets: Decider
    when: str | bool = True
    accepts: str | None = None
    refuses: str | None = None
    at_most: str | None = None

    @property
    def name(self) -> str:
        return (self.names or self.env)[0]


class ServerKind(Model):
    """How one kind of server, such as vLLM, reads its flags."""

    # The flag by which an engine's command is recognised as this kind.
    sign: str = ""
    # Whether it takes the start of a long flag for the whole, as Python's argparse does.
    abbreviates: bool = False
    # Whether its requests share one KV cache. If not, each slot has room for the longest request.
    shares_kv_cache: bool = False
    flags: list[Rule] = Field(default_factory=list)


class Setting(NamedTuple):
    """A flag with its value, or a variable that does the same."""

    # The flag's usual spelling. It is empty for the words before the first flag.
    name: str
    # ON or OFF for a switch.
    value: str
    # As it was written: the words of a flag, or a variable's name alone.
    words: list[str]
    is_variable: bool = False


@cache
def _server_kinds() -> list[ServerKind]:
    path = bundled_dir() / "include" / "templates" / "engine_flags.yaml"
    kinds = parse_mapping(path.read_bytes(), str(path), is_bundled=True)
    return [ServerKind.parse(each, str(path)) for each in kinds.values()]


class FlagReader:
    """A parser for the flags of an engine's kind of server, and those in its own command."""

    def __init__(self, engine_args: Sequence[str], engine_flags: Iterable[str] = ()) -> None:
        """Recognise the engine by its arguments, which may still hold expressions.

        `engine_flags` are the names of its other flags.
        """
        in_command = set(
            re.findall(r"(?<![\w-])--[A-Za-z][\w-]*", " ".join([*engine_args, *engine_flags]))
        )
        in_command = {name.replace("_", "-") for name in in_command}
        self.kind = next(
            (each for each in _server_kinds() if each.sign in in_command), ServerKind()
        )
        self.rules = {rule.name: rule for rule in self.kind.flags}
        self._names = {name: rule.name for rule in self.kind.flags for name in rule.names}
        for name in sorted(each.replace("--no-", "--", 1) for each in in_command):
            self._names.setdefault(name, name)

    def flags(self, words: Sequence[str]) -> list[Setting]:
        """Split a command's words into its flags. No word is lost."""
        groups: list[list[str]] = []
        for word in words:
            if _FLAG.fullmatch(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        return [self._setting(group) for group in groups]

    def variables(self, env: Mapping[str, str]) -> list[Setting]:
        """Return the variables that stand for a flag of this kind of server."""
        return [
            Setting(rule.name, env[name], [name], is_variable=True)
            for rule in self.kind.flags
            for name in rule.env
            if name in env
        ]

    def _setting(self, words: list[str]) -> Setting:
        if not (found := _FLAG.fullmatch(words[0])):
            return Setting("", "", words)
        name, is_negated = self._usual_name(found[1].replace("_", "-"))
        value = " ".join(filter(None, [found[2], found[3], *words[1:]]))
        return Setting(name, OFF if is_negated else value or ON, words)

    def _usual_name(self, spelling: str) -> tuple[str, bool]:
        """Return the flag that `spelling` stands for, and whether it is its `--no-` form."""
        readings = [(spelling, False)]
        if spelling.startswith("--no-"):
            readings.append((spelling.replace("--no-", "--", 1), True))
        for start, is_negated in readings:
            if start in self._names:
                return self._names[start], is_negated
        for start, is_negated in readings if self.kind.abbreviates else ():
            whole = [name for name in self._names if name.startswith(start) and len(start) > 2]
            if whole and start.startswith("--"):
                return self._names[whole[0]], is_negated
        return readings[-1]
