"""The interface that every kind of report offers to the commands and the web routes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from cotenant.reporting.caveats import Caveat
from cotenant.reporting.formats import AnyRow, Format


class PageContext(NamedTuple):
    """Where a page is shown, and to whom. The defaults describe an offline file."""

    # The path at which the plugin is mounted. Without it, the page has no link to another page.
    base: str | None = None
    # The request's query string, which the page's links repeat.
    query: str = ""
    # Tells whether the viewer may see another result, given its row with `dag_id` and `dag_ids`.
    may_see: Callable[[AnyRow], bool] = lambda _: True

    def should_refresh(self, status: str) -> bool:
        """Tell whether the page reloads itself, as a served page of running work does."""
        return status == "running" and self.base is not None


OFFLINE = PageContext()


class Report(Protocol):
    """The results of a study, run, simulation, power run or probe job, in every output format.

    A stored result's report may read tables late, so keep its warehouse connection open.
    """

    @property
    def caveats(self) -> Sequence[Caveat]:
        """What a reader must know before relying on the results."""

    def table(self, name: str) -> Sequence[AnyRow]:
        """Return the rows of one table, for CSV or JSON. An unknown name raises `InputError`."""

    def as_data(self) -> dict[str, Any]:
        """Return the content of `report.json`."""

    def page(self, context: PageContext = OFFLINE) -> str:
        """Return the report as one self-contained HTML page."""

    def print(self, form: Format) -> None:
        """Print the report's summary, as `cotenant report` does."""

    def print_result(self, form: Format) -> None:
        """Print what `cotenant run --wait` shows at the end, which by default is the summary."""
        self.print(form)

    def failure_causes(self) -> list[str]:
        """Return the stored causes of a failure, for the error message of a command."""
        return []
