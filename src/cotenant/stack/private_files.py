"""Files that hold credentials."""

from pathlib import Path

from cotenant.whole_files import write_whole


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text, private=True)
