"""The `cotenant` command."""

import atexit
import gc
import os
import sys

import typer

from cotenant.cli import (
    backup,
    exchange,
    offline,
    plan,
    power,
    probes,
    reporting,
    running,
    selftest,
    sites,
    stack,
    stopping,
)
from cotenant.cli import backup as production
from cotenant.cli.failures import explained
from cotenant.common.errors import CotenantError, InputError
from cotenant.common.text import printable

app = typer.Typer(
    help="Measures how to share GPUs between model servers. Start with: demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    running.demo,
    stack.up,
    stack.status,
    stack.down,
    sites.discover,
    sites.rbac,
    sites.doctor,
    selftest.selftest,
    running.run,
    stopping.stop,
    running.sql,
    reporting.report,
    reporting.history,
    offline.modes,
    probes.probes,
    offline.render,
    offline.analyze,
    exchange.export,
    exchange.verify,
    backup.backup,
    backup.restore,
    production.migrate,
):
    app.command()(command)
app.command("import")(exchange.import_)
app.add_typer(plan.app, name="plan")
app.add_typer(power.app, name="power")


def main() -> None:
    # Python's collections on the way out would take a fifth of a short command's time.
    atexit.register(gc.freeze)
    try:
        with explained():
            app(prog_name=os.environ.get("COTENANT_COMMAND", "cotenant"))
    except CotenantError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
