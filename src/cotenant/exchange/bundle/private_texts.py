"""Finds what must not leave with a bundle: secrets, and on request hosts and GPUs."""

import ipaddress
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

SECRET_WORDS = "token|secret|password|passwd|pass|pwd|credentials?|apikey|key|auth|cookie|dsn"
GPU_UUID = re.compile(r"(?:GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_SECRET_NAME = re.compile(rf"(?i)(^|[-_])({SECRET_WORDS})([-_]|$)|password|secret")
_SECRET_FLAG = re.compile(r"(?i)--?([\w-]+[-_])?(token|secret|password|api[-_]?key|key)")
_SECRET_KEY = re.compile(r"(?i)([\w-]*[-_])?(api[-_]?key|password|authorization|access_token)")
# Also the ends of figures' names, such as joules_per_token.
_DOUBTFUL_KEY = re.compile(r"(?i)([\w -]*[-_ ])?(token|cookie|client[-_ ]secret)|secret")
_HEADER = re.compile(r"([\w-]+):\s*(.+)")
_HOST_KEY = re.compile(r"(?i)((load|gpu)[-_ ])?(node|host|pod(?=ip))[-_ ]?(name|ip)?")
_URL_KEYS = frozenset({"url", "urls", "dcgm_url"})
_SWITCHES = frozenset({"", "0", "1", "true", "false", "yes", "no", "on", "off", "none"})
_SHORTEST_DOUBTFUL = 8
_SHORTEST_RANDOM_TEXT = 16
# From a letter to a digit, or from a small letter to a capital.
_CHANGES_IN_RANDOM_TEXT = 3


@dataclass
class PrivateTexts:
    secrets: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    # Without their prefix.
    gpu_uuids: set[str] = field(default_factory=set)
    # What was measured: modes, models, engines and hardware.
    labels: set[str] = field(default_factory=set)

    def is_in_a_label(self, name: str) -> bool:
        """A host named after its model or its GPU: to replace that would falsify the results."""
        word = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
        return any(map(word.search, self.labels))

    def search_text(self, text: str) -> None:
        self.gpu_uuids.update(found.lower() for found in GPU_UUID.findall(text))

    def search(self, data: object, key: str = "") -> None:
        """In parsed JSON, or in a table's row."""
        if isinstance(data, dict):
            self._add_secrets(_in_environment(data.get("env")))
            for name, value in data.items():
                self.search(value, name)
        elif isinstance(data, list | tuple) and data and not isinstance(data[0], float):
            self._add_secrets(_after_flags([each for each in data if isinstance(each, str)]))
            for item in data:
                self.search(item, key)
        elif isinstance(data, str):
            self._search_value(key, data)

    def _search_value(self, key: str, text: str) -> None:
        self.search_text(text)
        is_word = re.search(r"[A-Za-z]", text) and len(text) >= _SHORTEST_DOUBTFUL
        if _SECRET_KEY.fullmatch(key) or (is_word and _DOUBTFUL_KEY.fullmatch(key)):
            self._add_secrets(iter([text]))
        if key == "cli_command":
            with suppress(ValueError):
                self._add_secrets(_after_flags(shlex.split(text)))
        if key in _URL_KEYS:
            with suppress(ValueError):
                self._add_host(urlsplit(text if "//" in text else f"//{text}").hostname or "")
        if _HOST_KEY.fullmatch(key):
            self._add_host(text)

    def _add_secrets(self, values: Iterator[str]) -> None:
        self.secrets.update(value for value in values if value.lower() not in _SWITCHES)

    def _add_host(self, host: str) -> None:
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return
        if re.fullmatch(r"[\w.:-]+", host) and host != "localhost":
            self.hosts.add(host.lower())


def _in_environment(env: object) -> Iterator[str]:
    """A template's is a mapping, and a pod's a list."""
    pairs = list(env.items()) if isinstance(env, dict) else []
    if isinstance(env, list):
        pairs = [(each.get("name"), each.get("value")) for each in env if isinstance(each, dict)]
    for name, value in pairs:
        if isinstance(value, str) and (_SECRET_NAME.search(str(name)) or _looks_random(value)):
            yield value


def _looks_random(value: str) -> bool:
    """Letters and digits in one long word, which is no path, address, size or device."""
    is_word = re.fullmatch(r"[A-Za-z0-9][\w+/=.-]*", value) and not GPU_UUID.search(value)
    longest = max(re.findall(r"[A-Za-z0-9+]+", value), key=len, default="")
    changes = len(re.findall(r"[a-zA-Z]\d|[a-z][A-Z]", value))
    is_long = len(value) >= _SHORTEST_RANDOM_TEXT and len(longest) >= _SHORTEST_RANDOM_TEXT // 2
    return bool(is_word) and is_long and changes >= _CHANGES_IN_RANDOM_TEXT


def _after_flags(words: list[str]) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if _SECRET_FLAG.fullmatch(flag) and (equals or not following.startswith("--")):
            yield value if equals else following
        header = _HEADER.fullmatch(word) or _HEADER.fullmatch(f"{word}: {following}")
        if (
            header
            and (_SECRET_KEY.fullmatch(header[1]) or _DOUBTFUL_KEY.fullmatch(header[1]))
            and (header[0] == word or len(words) == 2)
        ):
            yield header[2]
