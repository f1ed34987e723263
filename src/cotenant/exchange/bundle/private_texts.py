"""Finds what must not leave with a bundle: secrets, and on request hosts and GPUs."""

import ipaddress
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from cotenant.exchange.bundle.text_pieces import (
    JSON_STRING,
    WHOLE_JSON_BYTES,
    after_a_json_value,
    pieces,
)
from cotenant.spec.credentials import (
    DOUBTFUL_KEY,
    GPU_UUID,
    SECRET_KEY,
    is_secret_variable,
    is_switch,
    secrets_after_flags,
)

_HOST_KEY = re.compile(r"(?i)((load|gpu)[-_ ])?(node|host|pod(?=ip))[-_ ]?(name|ip)?")
_URL_KEYS = frozenset({"url", "urls", "dcgm_url"})
_SHORTEST_DOUBTFUL = 8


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
        # The pattern is slow, and gigabytes of records hold neither prefix.
        if "gpu-" in (lowered := text.lower()) or "mig-" in lowered:
            self.gpu_uuids.update(GPU_UUID.findall(lowered))

    def search_json_file(self, path: Path) -> None:
        """Search a small file as parsed data, and a large one string by string."""
        if path.stat().st_size <= WHOLE_JSON_BYTES:
            with suppress(ValueError):  # A failed run may have left half a file.
                self.search(json.loads(path.read_bytes()))
            return
        key = ""
        for piece in pieces(path, after_a_json_value):
            for literal, colon in JSON_STRING.findall(piece):
                with suppress(ValueError):
                    if colon:
                        key = json.loads(literal)
                    else:
                        self._search_value(key, json.loads(literal))

    def search(self, data: object, key: str = "") -> None:
        """In parsed JSON, or in a table's row."""
        if isinstance(data, dict):
            self._add_secrets(_in_environment(data.get("env")))
            for name, value in data.items():
                self.search(value, name)
        elif isinstance(data, list | tuple) and data and not isinstance(data[0], float):
            self._add_secrets(secrets_after_flags([each for each in data if isinstance(each, str)]))
            for item in data:
                self.search(item, key)
        elif isinstance(data, str):
            self._search_value(key, data)

    def _search_value(self, key: str, text: str) -> None:
        self.search_text(text)
        is_word = re.search(r"[A-Za-z]", text) and len(text) >= _SHORTEST_DOUBTFUL
        if SECRET_KEY.fullmatch(key) or (is_word and DOUBTFUL_KEY.fullmatch(key)):
            self._add_secrets(iter([text]))
        if key == "cli_command":
            with suppress(ValueError):
                self._add_secrets(secrets_after_flags(shlex.split(text)))
        if key in _URL_KEYS:
            with suppress(ValueError):
                self._add_host(urlsplit(text if "//" in text else f"//{text}").hostname or "")
        if _HOST_KEY.fullmatch(key):
            self._add_host(text)

    def _add_secrets(self, values: Iterator[str]) -> None:
        self.secrets.update(value for value in values if not is_switch(value))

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
        if isinstance(value, str) and is_secret_variable(str(name), value):
            yield value
