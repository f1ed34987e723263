"""A key for Numba's cache, which by itself notices a change only in an entry's own file."""

import zlib
from pathlib import Path


def checksum_beside(file: str) -> int:
    """Of every module in that file's folder."""
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(file).parent.glob("*.py")))))
