"""Writes the result file, which is always complete JSON and names no person or host."""

import contextlib
import json
import os
import platform
import pwd
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Message = dict[str, Any]

FORMAT, FORMAT_VERSION = "cotenant-selftest", 1
# The keys that hold other programs' free text.
_FREE_TEXT = ("error", "raw", "stderr", "traceback")
_FOLDERS_OF_A_PATH = re.compile(r"""(?<![^\s"'=(\[,:])/[^\s"',:]+/""")


class ResultFile:
    """The self-check's JSON result, which is saved again whenever something is recorded.

    Folder paths and the user's and host's names are removed first.
    """

    def __init__(self, path: Path, work: Path, heading: Message) -> None:
        self.path = path
        self.content: Message = {"format": FORMAT, "format_version": FORMAT_VERSION, **heading}
        host = platform.node()
        names = [host, host.partition(".")[0], os.environ.get("USER"), os.environ.get("LOGNAME")]
        folders = [str(work), sys.prefix, sys.base_prefix, os.environ.get("HOME")]
        with contextlib.suppress(KeyError):  # A container's user may have no account.
            account = pwd.getpwuid(os.getuid())
            names.append(account.pw_name)
            folders.append(account.pw_dir)
        self._names = re.compile(rf"(?<![^\W_])({_any_of(names)})(?![^\W_])")
        # These folders may hold spaces, at which the general pattern for a path would stop.
        self._folders = re.compile(rf"({_any_of([each for each in folders if each != '/'])})(?=/)")
        self.save()

    def record(self, parent: Message, **values: object) -> None:
        """Anonymise `values`, add them to `parent` (a dict in the result), and save the file."""
        parent.update(self.scrubbed(values))
        self.save()

    def section(self, parent: Message, name: str) -> Message:
        """Add an empty dict to `parent` under `name`, and return it for recording into."""
        section: Message = {}
        parent[name] = section
        return section

    def save(self) -> None:
        """Write the result file atomically, so that an interrupted self-check leaves valid JSON."""
        draft = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        try:
            with draft.open("x") as file:
                file.write(json.dumps(self.content) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def scrubbed(self, value: Any, is_free_text: bool = False) -> Any:
        """Return `value` anonymised: without folder paths, and without user and host names.

        The names are removed only from free text, such as errors and stderr, since a user called
        `gpu` must not corrupt a reading.
        """
        if isinstance(value, dict):
            return {key: self.scrubbed(each, key in _FREE_TEXT) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.scrubbed(each, is_free_text) for each in value]
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode().replace("\0", "")
        if "/" in text:
            text = _FOLDERS_OF_A_PATH.sub(".../", self._folders.sub("/folder", text))
        return self._names.sub("...", text) if is_free_text else text


def _any_of(texts: Sequence[str | None]) -> str:
    """Return a pattern that matches the longest of `texts`, or nothing if there is none."""
    known = sorted({each for each in texts if each}, key=len, reverse=True)
    return "|".join(map(re.escape, known)) or "(?!)"
