"""Stores sources as one imported study: all of them, or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple
from uuid import NAMESPACE_URL, UUID, uuid5

from sqlalchemy import Connection, Engine, func, literal, select, update
from sqlalchemy.dialects.postgresql import JSONB, insert

from cotenant.exchange.entries import Row, Source
from cotenant.exchange.storing import ClashError, StudyWriter
from cotenant.paths import home_dir
from cotenant.spec.validation import canonical, match_name
from cotenant.warehouse.artifacts import Artifacts
from cotenant.warehouse.import_tables import imports
from cotenant.warehouse.judging import judge
from cotenant.warehouse.locks import Lock
from cotenant.warehouse.tables import runs, studies


@dataclass(frozen=True)
class Destination:
    name: str
    # If not, and the study holds something else in their place, the sources get a new study.
    is_chosen: bool = True
    replace: bool = False
    credit: str | None = None
    # The baseline, the margin and the goal, as far as they were given.
    settings: Row = field(default_factory=dict)


class Imported(NamedTuple):
    study_id: UUID
    name: str
    credit: str | None
    # Each with whether it is new to the study.
    sources: list[tuple[Source, bool]]
    # Why the study has another name than was meant.
    clash: str | None


def store_study(engine: Engine, sources: Sequence[Source], to: Destination) -> Imported:
    with engine.begin() as connection:
        Lock.IMPORT.hold(connection)
        imported = _store_where_it_fits(connection, sources, to)
    judge(engine, imported.study_id)
    return imported


def _store_where_it_fits(
    connection: Connection, sources: Sequence[Source], to: Destination
) -> Imported:
    clash, numbers = None, count(2)
    name = to.name
    while True:
        study_id = uuid5(NAMESPACE_URL, f"cotenant:import/{canonical(name)}")
        is_new = not connection.scalar(select(studies.c.study_id).filter_by(study_id=study_id))
        try:
            with connection.begin_nested():
                return _store(connection, study_id, name, sources, to)._replace(clash=clash)
        except ClashError as error:
            if is_new or to.is_chosen or to.replace:
                advice = "Tell them apart by arm, round or trial, or name another --study"
                advice += "" if is_new or to.replace else "; --replace takes a source anew"
                raise ClashError(f"{error}. {advice}") from None
            clash, name = clash or str(error), f"{to.name}-{next(numbers)}"


def _store(
    connection: Connection, study_id: UUID, name: str, sources: Sequence[Source], to: Destination
) -> Imported:
    kinds = set(connection.scalars(select(imports.c.kind).filter_by(subject_id=study_id)))
    if "bundle" in kinds:
        raise ClashError(f"the study {name} came in a bundle, and takes nothing more")
    fresh = {"name": name, "origin": "imported", "status": "succeeded", "ended_at": func.now()}
    connection.execute(
        insert(studies).values(study_id=study_id, settings={}, **fresh).on_conflict_do_nothing()
    )
    writer = StudyWriter(connection, study_id, name)
    added = []
    for read in sources:
        source = read.with_lengths(writer.stored_lengths()) if read.with_lengths else read
        added.append((source, writer.add(source, to.replace)))
    study = connection.execute(select(studies).filter_by(study_id=study_id)).one()
    settings = _settings(connection, study_id, study.settings | to.settings, sources)
    credit = _credit(study.credit, to.credit, *(source.credit for source in sources))
    connection.execute(
        update(studies).filter_by(study_id=study_id).values(settings=settings, credit=credit)
    )
    if "price_per_hour" in settings:
        price = literal({"price_per_hour": settings["price_per_hour"]}, JSONB)
        priced = update(runs).values(settings=runs.c.settings.concat(price))
        connection.execute(priced.filter_by(study_id=study_id))
    for source in (source for source, is_new in added if is_new):
        _keep_files(connection, study_id, source)
    return Imported(study_id, study.name, credit, added, None)


def _settings(connection: Connection, study_id: UUID, known: Row, sources: Sequence[Source]) -> Row:
    own = select(runs.c.arm, runs.c.mode, runs.c.round).filter_by(study_id=study_id)
    rows = connection.execute(own).all()
    mode_of = {row.arm: row.mode for row in rows}
    listed = [*known.get("arms", []), *(e.run.arm for source in sources for e in source.entries)]
    arms = [arm for arm in dict.fromkeys(listed) if arm in mode_of]
    # A mode's name stands for its first arm.
    arm_of = {mode_of[arm]: arm for arm in reversed(arms)} | {arm: arm for arm in arms}
    baseline = [arm_of[match_name("baseline", name, arm_of)] for name in known.get("baseline", [])]
    return known | {
        "arms": arms,
        "modes": [mode_of[arm] for arm in arms],
        "rounds": len({row.round for row in rows}),
        **({"baseline": list(dict.fromkeys(baseline))} if baseline else {}),
    }


def _credit(*credits: str | None) -> str | None:
    """None is ever dropped."""
    whole = ""
    for credit in filter(None, credits):
        whole = whole if credit in whole else f"{whole} | {credit}".removeprefix(" | ")
    return whole or None


def _keep_files(connection: Connection, study_id: UUID, source: Source) -> None:
    files = {
        (entry.run_id(study_id), name): path
        for entry in source.entries
        for name, path in entry.files.items()
    }
    for (run_id, name), path in files.items():
        store = Artifacts(connection.engine, home_dir() / "artifacts", run_id, 1)
        store.add_within(connection, "aiperf", name, path)
