"""Reads what the simulators need to know of a mode."""

from collections.abc import Sequence
from uuid import UUID

from cotenant.analysis.decision.judgement import Judgement
from cotenant.errors import InputError
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.behaviour_in_study import Memory, behaviour_in
from cotenant.planning.sizing.gaps import run_words
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.settings import usual_sites
from cotenant.spec.site import EMBEDDED_SITE
from cotenant.spec.templates import Mode
from cotenant.spec.validation import canonical, match_name
from cotenant.warehouse.facts import credit_of, read_study
from cotenant.warehouse.reading import Reader, rows_of
from cotenant.warehouse.subjects import subject_in

_MOST_TRIED = 5
_LATEST = """
    SELECT study_id FROM results.runs
    WHERE origin = 'measured' AND study_id IS NOT NULL AND status = 'succeeded'
    GROUP BY 1
    HAVING array_agg(replace(lower(mode), '-', '_')) || array_agg(replace(lower(arm), '-', '_'))
           @> %s::text[]
    ORDER BY max(started_at) DESC LIMIT %s
"""
_MEMORY = """
    SELECT p.run_id, max(used.mib - own.mib) AS outside_shares_mib, max(own.seen) AS seen
    FROM results.points p
    CROSS JOIN LATERAL (
        SELECT max(s.gpu_memory_used_mib) AS mib FROM results.device_samples s
        WHERE (s.run_id, s.device) = (p.run_id, p.device) AND s.tenant IS NULL
          AND s.sampled_at + coalesce(p.clock_offset_ms, 0) * interval '1 millisecond'
              BETWEEN p.window_start + interval '1 second' AND p.window_end) used
    CROSS JOIN LATERAL (
        SELECT sum(least(t.gpu_memory_peak_mib, t.gpu_memory_mib)) AS mib,
               max(t.gpu_memory_seen_mib) AS seen
        FROM results.tenant_points t WHERE t.point_id = p.point_id
        HAVING count(*) = count(t.gpu_memory_peak_mib)) own
    WHERE p.study_id = %s AND p.rankable AND used.mib IS NOT NULL AND own.seen > 0
    GROUP BY 1
"""


def read_behaviours(
    connection: Reader, modes: Sequence[str], study: str | None
) -> dict[str, Behaviour]:
    """All from one study, so that they can be compared: by default the latest that has them."""
    catalogue = Catalogue()
    known = {mode.name: mode for mode in catalogue.readable(Mode)}
    if study:
        candidates = [subject_in(connection, study)]
    else:
        names = [canonical(mode) for mode in modes]
        candidates = [row["study_id"] for row in rows_of(connection, _LATEST, names, _MOST_TRIED)]
    lacks = []
    for study_id in candidates:
        judgement = Judgement(read_study(connection, study_id))
        memory = _memory(connection, study_id)
        try:
            found = {mode: behaviour_in(judgement, mode, known, memory) for mode in modes}
        except InputError as error:
            lacks.append(f"the study {study or study_id} will not do: {error}")
            continue
        credit = {"credit": credit_of(connection, study_id)}
        return {mode: each.model_copy(update=credit) for mode, each in found.items()}
    lack = lacks[0] if lacks else f"no study has measured {' and '.join(modes)}"
    if lacks and not all(canonical(mode) in known for mode in modes):
        raise InputError(lack)
    wanted = [known[match_name("mode", mode, known)] for mode in modes]
    raise InputError(f"{lack}. This would: cotenant {_gap_run(catalogue, wanted)}")


def _memory(connection: Reader, study_id: UUID) -> dict[UUID, Memory]:
    return {
        row["run_id"]: Memory(float(row["outside_shares_mib"]), float(row["seen"]))
        for row in rows_of(connection, _MEMORY, study_id)
    }


def _gap_run(catalogue: Catalogue, modes: Sequence[Mode]) -> str:
    is_gpu = modes[0].device_kind == "gpu"
    names = ["exclusive" if is_gpu else "cpu_exclusive", *(mode.name for mode in modes)]
    [site, *_] = usual_sites(catalogue, modes[0].device_kind)
    return run_words(
        {
            "site": "YOUR_GPU_SITE" if is_gpu and site == EMBEDDED_SITE else site,
            "modes": list(dict.fromkeys(names)),
            "grid": {"tenants": [2, 3, 4]} if is_gpu else None,
            "load_per": "tenant",
            "concurrency": [8 if is_gpu else 2],
            "rounds": 5,
        }
    )
