"""Writes a report to the file that an option names."""

from pathlib import Path

from cotenant.errors import InputError
from cotenant.whole_files import write_whole


def require_writable(option: str, out: Path) -> None:
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise InputError(f"{option}: {out} is a folder, or lies in one that does not exist")
    if out.suffix.lower() not in (".html", ".htm") and out.is_file():
        raise InputError(f"{option}: {out} is not an HTML file, and would be overwritten")


def write_page(option: str, out: Path, page: str) -> None:
    from cotenant.stack.progress import say

    try:
        write_whole(out, page)
    except OSError as error:
        raise InputError(f"{option}: cannot write {out}: {error.strerror}") from None
    say(f"Wrote {out.absolute()}")
