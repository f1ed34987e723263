"""Turns the aligned columns of `nvidia-smi dmon` and `dcgmi dmon` into CSV."""

import re

_HEADER = re.compile(r"\s*#\s*((date|time|gpu|entity)\b.*\b(pwr|power)\b.*)", re.IGNORECASE)
_ENTITY = re.compile(r"\b(GPU(?:-C?I)?) (\d+)\b")


def dmon_as_csv(text: str) -> str:
    """Return the log with its lines in place. Any other text is returned as it is."""
    first, _, rest = text.lstrip("\ufeff").partition("\n")
    if not (header := _HEADER.fullmatch(first[:10_000].rstrip())):
        return text
    names, lines = _cells(header[1]), rest.split("\n")
    # Both repeat the header, and put the units under it.
    rows = [[] if line.lstrip().startswith(("#", "ID")) else _cells(line) for line in lines]
    widths = {len(row) for row in rows[:10] if row}
    if len(names) not in widths:
        return text
    return "\n".join(",".join(row) for row in (names, *rows))


def _cells(line: str) -> list[str]:
    return _ENTITY.sub(r"\1-\2", line).replace(",", " ").split()
