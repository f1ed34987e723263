"""The search for the most tenants per device that meet the SLO: a bisection over deployments."""

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import Field

from cotenant.common.validation import Model

# `unknown`: its run says nothing about the SLO, as when it has failed to start.
Verdict = Literal["met", "missed", "unknown"]


class TenantSearch(Model):
    """The counts of tenants among which one arm is searched."""

    mode: str
    # The name of the arm that runs each count.
    arms: dict[int, str]
    # Why each of the other counts cannot run.
    unfit: dict[int, str] = Field(default_factory=dict)

    @property
    def most_runs(self) -> int:
        """The most runs that the bisection can take."""
        return len(self.arms).bit_length()

    def undecided(self, verdicts: Mapping[int, Verdict]) -> list[int]:
        """Return the counts between the highest pass and the lowest miss, which are still open."""
        missed = [count for count, verdict in verdicts.items() if verdict == "missed"]
        below = [count for count in sorted(self.arms) if not missed or count < min(missed)]
        most = max((count for count in below if verdicts.get(count) == "met"), default=0)
        return [count for count in below if count > most]

    def next_count(
        self, verdicts: Mapping[int, Verdict], given_up: Collection[int] = ()
    ) -> int | None:
        """Return the count of tenants to run next, or None if no run would help.

        A count that was given up is not a miss, but only the counts below it are still tried.
        """
        undecided = self.undecided(verdicts)
        ceiling = min((count for count in undecided if count in given_up), default=None)
        left = [count for count in undecided if ceiling is None or count < ceiling]
        if begun := [count for count in left if count in verdicts]:
            return begun[0]
        return left[(len(left) - 1) // 2] if left else None
