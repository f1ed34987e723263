"""How long earlier runs took to start, for an estimate of the next."""

from collections.abc import Iterable

from sqlalchemy import Engine, text

from cotenant.spec.estimate import StartUp
from cotenant.spec.run_plan import RunPlan

# On the views, since a command has only the analyst's rights.
_LATEST = text("""
    SELECT site, mode, model, tenants * coalesce(gpus, 1),
           extract(epoch FROM p.first_request - started_at)::float8
    FROM (SELECT * FROM results.runs
          WHERE origin = 'measured' AND status = 'succeeded' AND attempt = 1
            AND site = ANY(:sites) AND mode = ANY(:modes) AND model = ANY(:models)
          ORDER BY started_at DESC LIMIT 2000) r
    JOIN (SELECT run_id, min(window_start) AS first_request
          FROM results.points GROUP BY run_id) p USING (run_id)
    WHERE p.first_request > started_at
    ORDER BY started_at DESC
""")


def earlier_start_ups(engine: Engine, plans: Iterable[RunPlan]) -> list[StartUp]:
    """The latest first."""
    setups = {(plan.site.name, plan.mode.name, plan.workload.name) for plan in plans}
    sites, modes, models = map(list, zip(*setups, strict=True))
    with engine.connect() as connection:
        rows = connection.execute(_LATEST, {"sites": sites, "modes": modes, "models": models})
        return [StartUp(*row) for row in rows]
