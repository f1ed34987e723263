"""Corrupts sample files for fuzzing, as disks, editors, other tool versions and typos do."""

import re

DEEP = 3000
NUMBERS = [
    *b"0 -1 -0.0 1e-320 1e18 1e308 -1e308 1e999 NaN Infinity -inf 2147483648 0.5 1,5 0x10".split(),
    *b"4294967296 9223372036854775807 9223372036854775808 99999999999 1_0 null true".split(),
    b"",
    b"9" * 400,
    b"9" * 5000,
    "\u00b2".encode(),
    "\u0663".encode(),
]
VALUES = [
    *rb'null true 0 [] {} [null] [[]] {"a":{}} "" "\u0000" "\ud800"'.split(),
    *b'"../x" "=1+1" "{{7*7}}"'.split(),
    b'"' + b"x" * 70_000 + b'"',
    b"[" * DEEP + b"]" * DEEP,
    b'{"a":' * DEEP + b"1" + b"}" * DEEP,
    b'"0001-01-01T00:00:00+23:59"',
    b'"9999-12-31T23:59:59-23:59"',
]
SPECIAL_BYTES = [
    *(bytes([each]) for each in b"\0\xff\x80\r\n\t \"',;|\\-:%{}[]<>&*!#/."),
    *(each.encode() for each in "\ufeff\u2028\u0130\U0001f600"),
    *(b"\xff\xfe", b"\xed\xa0\x80", b" " * 20_000, b"," * 20_000, b"\n" * 20_000),
]
_NUMBER = re.compile(rb"-?\d[\d.]*")
_JSON_VALUE = re.compile(rb'(?<=[:\[ ,])(?:"[^"\n]*"(?!:)|\[[^][]*\]|\{[^{}]*\}|true|false|null)')
_WORD = re.compile(rb"[^\s,\"':]+")


def damaged(sample, random):
    """Return the bytes `sample` after one to three random corruptions."""
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        sample = random.choice(_CHANGES)(sample, random)
    return sample


def _swapping(pattern, replacements):
    """Return a corruption that replaces one match of `pattern`.

    The new text is one of `replacements`, or else another match from the same content.
    """

    def swap(content, random):
        if not (spans := [found.span() for found in pattern.finditer(content)]):
            return content
        start, end = random.choice(spans)
        others = replacements or [content[slice(*random.choice(spans))]]
        return content[:start] + random.choice(others) + content[end:]

    return swap


def _with_special_bytes(content, random):
    place = random.randint(0, len(content))
    return content[:place] + random.choice(SPECIAL_BYTES) + content[place + random.randint(0, 1) :]


def _with_a_gap(content, random):
    start = random.randint(0, len(content))
    return content[:start] + content[start + random.choice([1, 8, 200, len(content)]) :]


def _with_a_line_moved(content, random):
    """Return the content with one line moved, dropped or repeated."""
    lines = content.split(b"\n")
    line = lines.pop(random.randrange(len(lines)))
    for _ in range(random.randint(0, 2)):
        lines.insert(random.randint(0, len(lines)), line)
    return b"\n".join(lines)


_CHANGES = [
    *[_swapping(_NUMBER, NUMBERS)] * 3,
    *[_swapping(_JSON_VALUE, VALUES)] * 2,
    _swapping(_NUMBER, VALUES),
    _swapping(_WORD, [*NUMBERS, *VALUES]),
    _swapping(_WORD, None),
    _with_special_bytes,
    _with_a_gap,
    _with_a_line_moved,
]
