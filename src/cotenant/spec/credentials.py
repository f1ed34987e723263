"""Knows a credential by its name, by the flag before it or by its shape."""

import re
from collections.abc import Iterator, Sequence

SECRET_WORDS = "token|secret|password|passwd|pass|pwd|credentials?|apikey|key|auth|cookie|dsn"
GPU_UUID = re.compile(r"(?:GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
ALWAYS_SECRET = re.compile(
    "|".join(
        [
            r"""(?<=://)[^\s/"'\\]+(?=@)""",
            r"\b(?:hf_|ghp_|gho_|github_pat_|nvapi-|glpat-|sk-)[\w-]{16,}",
            r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
            r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
            r"(?<=Bearer )[\w.+/=-]{8,}",
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?-----END [A-Z ]*PRIVATE KEY-----",
        ]
    )
)
SECRET_KEY = re.compile(r"(?i)([\w-]*[-_])?(api[-_]?key|password|authorization|access_token)")
# Also the ends of figures' names, such as joules_per_token.
DOUBTFUL_KEY = re.compile(r"(?i)([\w -]*[-_ ])?(token|cookie|client[-_ ]secret)|secret")
# A shorter one turns up by chance, so it is replaced only where it is a whole value.
SHORTEST_SECRET = 6

_SECRET_NAME = re.compile(rf"(?i)(^|[-_])({SECRET_WORDS})([-_]|$)|password|secret")
_SECRET_FLAG = re.compile(r"(?i)--?([\w-]+[-_])?(token|secret|password|api[-_]?key|key)")
_HEADER = re.compile(r"([\w-]+):\s*(.+)")
_SWITCHES = frozenset(
    {"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "enabled", "disabled"}
)
_SHORTEST_RANDOM_TEXT = 16
# From a letter to a digit, or from a small letter to a capital.
_CHANGES_IN_RANDOM_TEXT = 3


def is_switch(value: str) -> bool:
    return value.lower() in _SWITCHES


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name) or _looks_random(value)


def secrets_after_flags(words: Sequence[str]) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if _SECRET_FLAG.fullmatch(flag) and (equals or not following.startswith("--")):
            yield value if equals else following
        header = _HEADER.fullmatch(word) or _HEADER.fullmatch(f"{word}: {following}")
        if (
            header
            and (SECRET_KEY.fullmatch(header[1]) or DOUBTFUL_KEY.fullmatch(header[1]))
            and (header[0] == word or len(words) == 2)
        ):
            yield header[2]


def _looks_random(value: str) -> bool:
    """Letters and digits in one long word, which is no path, address, size or device."""
    is_word = re.fullmatch(r"[A-Za-z0-9][\w+/=.-]*", value) and not GPU_UUID.search(value)
    longest = max(re.findall(r"[A-Za-z0-9+]+", value), key=len, default="")
    changes = len(re.findall(r"[a-zA-Z]\d|[a-z][A-Z]", value))
    is_long = len(value) >= _SHORTEST_RANDOM_TEXT and len(longest) >= _SHORTEST_RANDOM_TEXT // 2
    return bool(is_word) and is_long and changes >= _CHANGES_IN_RANDOM_TEXT
