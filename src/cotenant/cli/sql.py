"""The command `sql`, which queries the warehouse."""

from typing import Annotated

import typer

from cotenant.cli.options import FormatOption
from cotenant.reporting.formats import Format, print_rows
from cotenant.stack.services import analyst_url
from cotenant.warehouse.reading import ask


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One query on the schema results.")],
    form: FormatOption = Format.TABLE,
) -> None:
    """Ask the warehouse, read-only."""
    print_rows(*ask(analyst_url(), query), form)
