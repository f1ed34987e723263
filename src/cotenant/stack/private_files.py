"""Files that hold credentials."""

import os
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    """Writes a file that only its owner can read, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    with partial.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # Else a power cut could leave it empty, and the passwords lost.
    partial.replace(path)
