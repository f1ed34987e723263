"""The commands that maintain a warehouse: `backup`, `restore` and `migrate`."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Annotated

import typer

import cotenant.exchange.backup
from cotenant.cli.options import FormatOption
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from cotenant.exchange.backup import Copied, back_up
from cotenant.exchange.upgrade import migrate_external
from cotenant.reporting.formats import Format, print_rows
from cotenant.stack.postgres import postgres_programs
from cotenant.stack.progress import say
from cotenant.stack.state import WAREHOUSE_ROLE


def backup(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or an empty folder.")],
    form: FormatOption = Format.TABLE,
) -> None:
    """Copy the warehouse, its raw files and your templates into a folder."""
    _print_copied(back_up(_owner_url(), out, home_dir() / "templates", _postgres_program), form)


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that backup wrote.")],
    artifacts: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the raw files go, if not into the home."),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Fill a new warehouse from a backup of this version or an earlier one."""
    raw_files, templates = artifacts or home_dir() / "artifacts", home_dir() / "templates"
    _print_copied(
        cotenant.exchange.backup.restore(
            _owner_url(), folder, raw_files.resolve(), templates, _postgres_program
        ),
        form,
    )


def _owner_url() -> str:
    return warehouse_url(WAREHOUSE_ROLE)


def _postgres_program(name: str, server_version: int) -> Path:
    """Return the path of a Postgres client program, such as pg_dump.

    The user's own is taken only if it has the server's major version, since an older pg_dump
    refuses to work. Otherwise ours is installed.
    """
    if installed := shutil.which(name):
        banner = subprocess.run([installed, "--version"], capture_output=True, check=False).stdout
        if re.search(rb"\(PostgreSQL\) %d\b" % server_version, banner):
            return Path(installed)
    return postgres_programs() / "bin" / name


def _print_copied(copied: Copied, form: Format) -> None:
    print_rows(copied._fields, [copied], form)
    if copied.raw_files_left_out:
        say(
            "Some raw files are not in the backup: they were in an object store or on another "
            "machine, or had been removed or changed. results.artifacts says where they were."
        )


def migrate(
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            envvar="COTENANT_WAREHOUSE_URL",
            help="The database, as its owner: postgresql://USER:PASSWORD@HOST:PORT/DATABASE.",
        ),
    ] = None,
    readers: Annotated[
        list[str] | None,
        typer.Option(
            "--reader", metavar="ROLE", help="An existing role to let read the views. Repeatable."
        ),
    ] = None,
    # A stray argument is accepted here, since Typer's own complaint would print the URL's password.
    stray: Annotated[str | None, typer.Argument(hidden=True, metavar="--url URL")] = None,
) -> None:
    """Create or upgrade the warehouse in a Postgres database of your own. Safe to repeat."""
    if stray or not url:
        raise InputError("name the database with --url, or in COTENANT_WAREHOUSE_URL")
    database = migrate_external(url, readers or [])
    say(f"The warehouse in {database} is up to date.")
