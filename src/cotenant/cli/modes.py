"""The commands that show the sharing modes, `modes` and `render`. Both must start quickly."""

import sys
from typing import Annotated
from uuid import UUID

import typer

from cotenant.benchmark.deploy.manifests import tenant_objects
from cotenant.benchmark.deploy.share_notes import notes_on_shares
from cotenant.benchmark.plan.build import plan_run
from cotenant.cli.options import ConfOption, FormatOption, SetOption, read_run_params
from cotenant.common.text import printable
from cotenant.common.validation import canonical
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import EXAMPLE_SITES
from cotenant.config.templates import Mode
from cotenant.kube.pods import AttemptId
from cotenant.reporting.formats import Format, print_rows, print_yaml


def modes(form: FormatOption = Format.TABLE) -> None:
    """List the ways of sharing a device."""
    catalogue = Catalogue()
    columns = ["name", "device_kind", "gpu_cousin", "compute_share", "memory_share", "description"]
    found = [catalogue.get(Mode, name) for name in catalogue.names(Mode)]
    rows = [[*(getattr(mode, name) for name in columns), [*mode.options] or None] for mode in found]
    print_rows([*columns, "options"], rows, form)


def render(
    mode: Annotated[str, typer.Argument(metavar="MODE", help="As `modes` lists them.")],
    conf: ConfOption = None,
    assignments: SetOption = None,
) -> None:
    """Print a mode's tenant pods as YAML, for an example site unless you set one."""
    given = read_run_params(conf, assignments)
    if "site" in map(canonical, given):
        # Imported here, since it loads the stack's libraries and most calls name no site.
        from cotenant.stack.connections import catalogue_with_connections

        catalogue = catalogue_with_connections()
    else:
        catalogue = Catalogue(reads_any_folder=True)
        given["site"] = EXAMPLE_SITES[catalogue.get(Mode, mode).device_kind]
    plan, attempt = plan_run(catalogue, mode, given), AttemptId(UUID(int=0), 1)
    for note in notes_on_shares([plan]):
        print(printable(note), file=sys.stderr)
    print_yaml([each for tenant in plan.tenants for each in tenant_objects(plan, attempt, tenant)])
