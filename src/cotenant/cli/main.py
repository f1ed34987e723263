"""The `cotenant` command, and the list of its sub-commands.

Only the module of the command that was asked for is imported, since some take seconds to load.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

import typer

from cotenant.cli.failures import explain_machine_failures
from cotenant.cli.list_options import ListCommand
from cotenant.common.errors import CotenantError, InputError
from cotenant.common.text import printable

_GROUPS = {
    "plan": "How many GPUs are needed, and where work goes.",
    "power": "Power models: train, list, export and use them.",
}
# Each command's module in this package, and the first line of its docstring for the list in
# `--help`. The command is that module's function of the same name.
COMMANDS = {
    "demo": (
        "running",
        "Start everything, compare ways to share this machine's GPU or cores, "
        "and print the result.",
    ),
    "up": (
        "stack",
        "Start Postgres, Airflow and, unless you name a cluster, a one-node Kubernetes.",
    ),
    "status": (
        "stack",
        "Show which services run, and how to reach them. Exits with 1 if work cannot go on.",
    ),
    "down": (
        "stack",
        "Stop everything and free the nodes. The data stays, and unfinished work resumes at up.",
    ),
    "discover": (
        "sites",
        "Print the site file of a GPU node. --set and --conf give its other keys.",
    ),
    "rbac": (
        "sites",
        "Print the namespaces, service account and least rights that a site's runs need.",
    ),
    "doctor": (
        "sites",
        "Say what this machine or a site can run, and what it lacks. Exits with 1 if nothing can.",
    ),
    "selftest": (
        "selftest",
        "Write a one-file check for any machine with an NVIDIA GPU, or judge what it recorded.",
    ),
    "run": ("running", "Trigger a DAG through Airflow's REST API."),
    "stop": (
        "running",
        "Stop a study, a run, a power run, probes or a sweep, and wait for its teardown.",
    ),
    "sql": ("sql", "Ask the warehouse, read-only."),
    "report": (
        "reporting",
        "Write a report as one offline HTML file, and print its recommendation.",
    ),
    "history": (
        "reporting",
        "Compare the latest runs with earlier ones. Exits with 1 if any has regressed.",
    ),
    "modes": ("modes", "List the ways of sharing a device."),
    "probes": (
        "probes",
        "List, search and describe the probes of a node; try one, or read its log.",
    ),
    "render": (
        "modes",
        "Print a mode's tenant pods as YAML, for an example site unless you set one.",
    ),
    "analyze": ("analyze", "Compute a device's throughput and latency from a load tool's results."),
    "export": ("exchange", "Write a bundle that someone else can check, import and run again."),
    "verify": (
        "exchange",
        "Check a bundle's hashes, and recompute its figures from its raw records. Needs no stack.",
    ),
    "backup": ("backup", "Copy the warehouse, its raw files and your templates into a folder."),
    "restore": ("backup", "Fill a new warehouse from a backup of this version or an earlier one."),
    "migrate": (
        "backup",
        "Create or upgrade the warehouse in a Postgres database of your own. Safe to repeat.",
    ),
    "import": (
        "exchange",
        "Store results that were measured elsewhere. Importing twice changes nothing.",
    ),
    "plan place": (
        "plan.place",
        "Simulate how much of a cluster's GPUs each placement policy puts to use.",
    ),
    "plan burst": (
        "plan.burst",
        "Simulate a job queue that overflows to the cloud: cost against waiting, for each policy.",
    ),
    "plan size": (
        "plan.size",
        "The devices, cost, energy and headroom that a demand needs under each mode.",
    ),
    "plan stranded": (
        "plan.stranded",
        "Say how much of your cluster's GPU capacity is stranded, and why. It changes nothing.",
    ),
    "power fit": (
        "power",
        "Train power models on a table, and choose one on held-out workloads. Needs no stack.",
    ),
    "power predict": ("power", "Estimate the watts of each row of a table. Needs no stack."),
    "power models": ("power", "List the models that power runs have chosen, the latest first."),
    "power export": ("power", "Write a stored model to a file."),
}


def main() -> None:
    """Run the command. Exit with 2 on bad input, and with 1 on any other failure."""
    # Python's garbage collections on the way out would take a fifth of a short command's time.
    atexit.register(gc.freeze)
    try:
        with explain_machine_failures():
            _app_for(sys.argv[1:])(prog_name=os.environ.get("COTENANT_COMMAND", "cotenant"))
    except CotenantError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def load_command(command: str) -> Callable[..., None]:
    """Import and return the function of a command, such as "plan size"."""
    module, name = import_module(f"cotenant.cli.{COMMANDS[command][0]}"), command.split()[-1]
    function: Callable[..., None] = getattr(module, "import_" if name == "import" else name)
    return function


def _app_for(arguments: Sequence[str]) -> typer.Typer:
    """Return an app in which only the command named in `arguments` is loaded and can run."""
    app = typer.Typer(
        help="Measures how to share GPUs between model servers. Start with: demo",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    groups = {"": app}
    for name, summary in _GROUPS.items():
        groups[name] = typer.Typer(help=summary, no_args_is_help=True)
        app.add_typer(groups[name], name=name)
    words = [word for word in arguments if not word.startswith("-")]
    for command, (_, summary) in COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if command.split() == words[: len(command.split())]:
            kind = ListCommand if group == "plan" else None
            groups[group].command(name, cls=kind)(load_command(command))
        else:
            groups[group].command(name, help=summary)(lambda: None)
    return app
