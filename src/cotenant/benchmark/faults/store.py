"""Stores an attempt's fault trials, each as it ends. A write is safe to repeat."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from uuid import UUID, uuid5

from sqlalchemy import Engine, select, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.benchmark.faults.verdicts import Neighbour, Proof, Span, Verdict
from cotenant.benchmark.store.runs import require_current
from cotenant.config.faults import FaultCase
from cotenant.warehouse.connection import retry_on_disconnect
from cotenant.warehouse.tables import fault_neighbours, fault_trials


@dataclass(frozen=True)
class TrialResult:
    """The verdict of one fault trial, with proof that the fault fired and each neighbour's harm."""

    verdict: Verdict
    reason: str | None
    proof: Proof | None = None
    device: str | None = None
    span: Span | None = None
    no_canary: str | None = None
    neighbours: Sequence[Neighbour] = ()
    offender_service: str | None = None


class FaultRows:
    """The fault trials of one attempt in the warehouse."""

    def __init__(self, engine: Engine, run_id: UUID, attempt: int) -> None:
        self._engine, self._run_id, self._attempt = engine, run_id, attempt

    def settled(self) -> set[FaultCase]:
        """Return the trials for which any attempt of the run has stored a conclusive verdict."""
        trial = fault_trials.c
        query = select(trial.victim, trial.fault, trial.trial).where(
            trial.run_id == self._run_id, ~trial.superseded, trial.verdict != "inconclusive"
        )
        with self._engine.connect() as connection:
            return {FaultCase(*row) for row in connection.execute(query)}

    @retry_on_disconnect
    def add(self, case: FaultCase, result: TrialResult) -> None:
        """Store a fault trial and each watched tenant's harm, superseding any earlier attempt's."""
        trial_id, span, proof = self._id(case), result.span, result.proof
        with self._engine.begin() as connection:
            require_current(connection, self._run_id, self._attempt)
            if connection.scalar(select(fault_trials.c.trial_id).filter_by(trial_id=trial_id)):
                return
            earlier = update(fault_trials).filter_by(run_id=self._run_id, **case._asdict())
            connection.execute(earlier.values(superseded=True))
            connection.execute(
                insert(fault_trials).values(
                    trial_id=trial_id,
                    run_id=self._run_id,
                    attempt=self._attempt,
                    **case._asdict(),
                    verdict=result.verdict,
                    reason=_storable(result.reason),
                    fired=bool(proof and proof.fired),
                    proof=_storable(proof.observed) if proof else None,
                    device=result.device,
                    injected_ns=span.injected_ns if span else None,
                    watched_until_ns=span.until_ns if span else None,
                    no_canary=_storable(result.no_canary),
                    offender_service=result.offender_service,
                )
            )
            for each in result.neighbours:
                connection.execute(insert(fault_neighbours).values(trial_id=trial_id, **_row(each)))

    @retry_on_disconnect
    def note_replacement(self, case: FaultCase, neighbour: str, seconds: float) -> None:
        """Record how long it took to replace a neighbour that had died, as its recovery time."""
        neighbour_row = update(fault_neighbours).filter_by(
            trial_id=self._id(case), neighbour=neighbour
        )
        with self._engine.begin() as connection:
            connection.execute(neighbour_row.values(recovery_s=seconds))

    def _id(self, case: FaultCase) -> UUID:
        return uuid5(self._run_id, f"{self._attempt}/{case.name}")


def _row(neighbour: Neighbour) -> dict[str, object]:
    return asdict(neighbour.harm) | {
        "neighbour": neighbour.name,
        "service": neighbour.service,
        "role": neighbour.role,
        "device": neighbour.device,
        "effect": neighbour.harm.effect,
        "error": _storable(neighbour.harm.error),
        "exit_code": neighbour.exit_code,
        "xids": neighbour.xids,
    }


def _storable(text: str | None) -> str | None:
    """Remove NUL characters, which a dying server may print and Postgres refuses."""
    return text and text.replace("\0", "")
