"""The `plan` commands."""

import typer

from cotenant.cli.plan import burst, place, size, stranded
from cotenant.cli.plan.options import ListCommand

app = typer.Typer(help="How many GPUs are needed, and where work goes.", no_args_is_help=True)
app.command(cls=ListCommand)(place.place)
app.command(cls=ListCommand)(burst.burst)
app.command(cls=ListCommand)(size.size)
app.command(cls=ListCommand)(stranded.stranded)
