views:
  tenant_steps:
    grain: >-
      One row per count of tenants that a search for the most tenants has chosen to run.
      Key: study_id, searched_arm, round, tenants.
    # Failed requests may be why a run failed, so there the others alone must make the miss.
    from: >-
      store.studies s
      CROSS JOIN jsonb_each(s.searches) AS search (name, plan)
      CROSS JOIN jsonb_each_text(search.plan -> 'arms') AS count (tenants, arm)
      JOIN store.study_slots t ON (t.study_id, t.arm) = (s.study_id, count.arm)
      LEFT JOIN LATERAL (
        SELECT * FROM store.runs r
        WHERE (r.study_id, r.arm, r.round) = (t.study_id, t.arm, t.round)
        ORDER BY r.started_at DESC LIMIT 1) r ON true
      CROSS JOIN LATERAL (
        SELECT bool_and(coalesce(p.slo_met, false)) AS all_met,
               min(p.slo_attainment_pct) FILTER (WHERE p.slo_met IS NOT NULL) AS attainment,
               avg(p.goodput_tokens_per_s) FILTER (WHERE 'goodput_tokens_per_s' <> ALL (p.barred)) AS goodput,
               bool_or(NOT p.slo_met AND p.verified AND (r.status = 'succeeded' OR p.flags = '{}'
                 OR p.flag_reasons - 'errors' - 'short_window' = '{}' AND EXISTS (
                   SELECT FROM store.tenant_points o
                   WHERE o.point_id = p.point_id AND o.requests > 0
                     AND o.slo_attainment_pct
                         + 100.0 * o.failed_requests / nullif(o.requests + o.failed_requests, 0)
                         < (r.settings ->> 'slo_percentile')::float8 - 1e-9))) AS any_missed
        FROM results.points p WHERE p.run_id = r.run_id) p
    computed:
      searched_arm: search.name
      tenants: count.tenants::integer
      step: >-
        (row_number() OVER (PARTITION BY t.study_id, search.name, t.round ORDER BY t.position))::integer
      run_id: r.run_id
      verdict: >-
        CASE WHEN r.status = 'succeeded' AND p.all_met THEN 'met'
             WHEN r.status <> 'running' AND p.any_missed THEN 'missed' ELSE 'unknown' END
      failure: r.failure
      slo_attainment_pct: p.attainment
      goodput_tokens_per_s: p.goodput
    columns:
      study_id: The study. Joins to studies.
      searched_arm: The arm whose tenants are searched.
      round: The round, from 1. Each has a search of its own.
      tenants: Model servers on each device in this step.
      step: Its place in the search, from 1.
      arm: The arm of its run.
      run_id: Its run; NULL until that has got the node. Joins to runs.
      verdict: >-
        met (the run succeeded, and every tenant met the SLO in every point), missed (a verified
        point shows that one did not) or unknown (it is running, it failed for another reason, or
        points.slo_met is NULL, as when its latencies are excluded).
      failure: Why its run failed.
      slo_attainment_pct: That of the worst tenant in its worst point.
      goodput_tokens_per_s: The mean of its points, per device.

  tenant_capacities:
    grain: >-
      One row per search for the most tenants per device that meet the SLO.
      Key: study_id, searched_arm, round.
    from: >-
      store.studies t
      CROSS JOIN jsonb_each(t.searches) AS search (name, plan)
      CROSS JOIN generate_series(1, (t.settings ->> 'rounds')::integer) AS rounds (round)
      CROSS JOIN LATERAL (
        WITH steps AS (
          SELECT * FROM results.tenant_steps s
          WHERE (s.study_id, s.searched_arm, s.round) = (t.study_id, search.name, rounds.round)
        ), missed AS (
          SELECT min(tenants) AS tenants FROM steps WHERE verdict = 'missed'
        ), best AS (
          SELECT s.* FROM steps s, missed
          WHERE s.verdict = 'met' AND (s.tenants < missed.tenants) IS NOT false
          ORDER BY s.tenants DESC LIMIT 1)
        SELECT best.tenants AS most, best.run_id, best.goodput_tokens_per_s,
               best.slo_attainment_pct, missed.tenants AS missed,
               (SELECT slo_attainment_pct FROM steps WHERE tenants = missed.tenants) AS missed_pct,
               (SELECT count(run_id) FROM steps) AS runs
        FROM missed LEFT JOIN best ON true) found
      CROSS JOIN LATERAL (
        SELECT count(*) = 0 AS settled FROM jsonb_object_keys(search.plan -> 'arms') AS tenants
        WHERE tenants::integer > coalesce(found.most, 0)
          AND (tenants::integer < found.missed) IS NOT false) state
      LEFT JOIN LATERAL (
        SELECT tenants::integer, reason
        FROM jsonb_each_text(search.plan -> 'unfit') AS unfit (tenants, reason)
        WHERE tenants::integer > coalesce(found.most, (
                SELECT min(fit::integer) FROM jsonb_object_keys(search.plan -> 'arms') AS fit))
          AND (tenants::integer < found.missed) IS NOT false
          AND NOT EXISTS (
                SELECT FROM jsonb_object_keys(search.plan -> 'arms') AS fit
                WHERE NOT state.settled AND fit::integer > tenants::integer)
        ORDER BY 1 LIMIT 1) unfit ON true
      LEFT JOIN store.runs best ON best.run_id = found.run_id
    computed:
      searched_arm: search.name
      round: rounds.round
      mode: search.plan ->> 'mode'
      device_kind: (SELECT min(r.device_kind) FROM store.runs r WHERE r.study_id = t.study_id)
      settled: state.settled
      barred_by: >-
        ARRAY(SELECT DISTINCT f.flag FROM store.audit f JOIN store.points p USING (point_id)
              WHERE p.run_id = found.run_id AND NOT p.superseded AND 'tokens_per_s' = ANY (f.bars) ORDER BY 1)
      most_tenants: >-
        coalesce(found.most, CASE WHEN found.missed = 1 THEN 0 END)
      fewest_missed: coalesce(unfit.tenants, found.missed)
      limited_by: >-
        CASE WHEN NOT state.settled THEN NULL WHEN unfit.tenants IS NOT NULL THEN 'fit'
             WHEN found.missed IS NOT NULL THEN 'slo' ELSE 'max_tenants' END
      miss_reason: >-
        coalesce(unfit.reason,
          'its worst tenant had ' || trunc(found.missed_pct::numeric, 1) || '% of requests within the limits')
      runs: found.runs::integer
      run_id: found.run_id
      arm: best.arm
      slo_attainment_pct: found.slo_attainment_pct
      goodput_tokens_per_s: found.goodput_tokens_per_s
      cost_per_million_good_tokens: >-
        nullif((best.settings ->> 'price_per_hour')::float8, 0) * 1e6 / 3600
        / nullif(found.goodput_tokens_per_s, 0)
      cost_per_tenant_hour: nullif((best.settings ->> 'price_per_hour')::float8, 0) / found.most
    columns:
      study_id: The study. Joins to studies.
      searched_arm: The arm whose tenants are searched.
      round: The round, from 1. Each has a search of its own.
      (labels): *labels
      settled: >-
        Whether no count is left between most_tenants and fewest_missed. If not, the search is
        running or a run has failed, and most_tenants is only a lower bound.
      most_tenants: >-
        The most tenants that were seen to meet the SLO. 0 if one alone missed it; NULL if no count
        met it and one alone was not tried.
      fewest_missed: The fewest that were too many; NULL if none was.
      limited_by: >-
        slo (fewest_missed ran and missed), fit (it cannot run, and was not tried) or max_tenants
        (the most that were asked for met it, so more may). NULL until it is settled.
      miss_reason: Why fewest_missed were too many.
      runs: The deployments that the search has used.
      run_id: The run with most_tenants. Joins to runs.
      arm: That run's arm.
      slo_attainment_pct: That of its worst tenant in its worst point.
      goodput_tokens_per_s: The mean of its points, per device.
      cost_per_million_good_tokens: The device's price over that goodput; NULL without a price.
      cost_per_tenant_hour: The device's price per hour over most_tenants.
      barred_by: The audit flags that bar that run's throughput. If there is one, do not rely on it.
