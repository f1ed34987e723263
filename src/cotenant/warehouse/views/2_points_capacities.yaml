views:
  capacities:
    grain: >-
      One row per measured run, searched or not: the highest load at which its worst tenant met the SLO, and
      the figures at that load, as means over its trials and devices. Key: run_id.
    # The loads count as in `count_loads` of cotenant.study.verdict.capacity.
    from: >-
      store.runs t
      CROSS JOIN LATERAL (
        WITH loads AS (
          SELECT p.load, count(*) AS points, min(p.arrival) AS arrival,
                 bool_or(NOT p.slo_met) AS missed,
                 bool_and(p.slo_met IS TRUE)
                   AND count(*) >= coalesce((t.settings ->> 'trials')::integer, 1) * coalesce(t.gpus, 1) AS met,
                 bool_or(p.flags = '{}' AND 'tokens_per_s' <> ALL (p.barred)) AS usable,
                 bool_and(p.verified) AS verified
          FROM results.points p WHERE p.run_id = t.run_id GROUP BY p.load
        ), first_pass AS (
          SELECT coalesce(min(load) FILTER (WHERE met), 'Infinity') AS load FROM loads
        ), misses AS (
          SELECT count(*) FILTER (WHERE l.load < f.load) AS below, min(l.load) AS lowest,
                 min(l.load) FILTER (WHERE l.load > f.load) AS above
          FROM loads l, first_pass f WHERE l.missed
        ), passes AS (
          SELECT count(*) AS count, max(l.load) FILTER (WHERE l.usable) AS highest
          FROM loads l, misses m WHERE l.met AND (l.load < m.above) IS NOT FALSE
        ), counted AS (
          SELECT CASE WHEN p.count > m.below THEN p.highest END AS met,
                 CASE WHEN p.count > m.below THEN m.above ELSE m.lowest END AS missed
          FROM passes p, misses m)
        SELECT min(c.met) AS met, min(c.missed) AS missed, min(l.load) AS lowest,
               max(l.load) AS highest, min(l.arrival) AS arrival,
               coalesce(sum(l.points), 0)::integer AS points, bool_and(l.verified) AS verified,
               array_agg(l.load ORDER BY l.load) FILTER (WHERE l.missed AND l.load < c.met) AS missed_below,
               array_agg(l.load ORDER BY l.load) FILTER (WHERE l.met AND l.load > c.missed) AS met_above
        FROM loads l, counted c
      ) found
      CROSS JOIN LATERAL (
        SELECT avg(p.tokens_per_s) AS tokens_per_s,
               avg(p.goodput_tokens_per_s) AS goodput_tokens_per_s,
               min(p.slo_attainment_pct) AS slo_attainment_pct, avg(p.fairness) AS fairness,
               CASE WHEN bool_and(p.joules_per_token IS NOT NULL AND 'joules_per_token' <> ALL (p.barred)) THEN
                 sum(p.joules_per_token * p.tokens_per_s) / nullif(sum(p.tokens_per_s), 0)
               END AS joules_per_token,
               min((SELECT min(o.requests + o.failed_requests) FROM store.tenant_points o
                    WHERE o.point_id = p.point_id)) AS fewest_requests
        FROM results.points p
        WHERE p.run_id = t.run_id AND p.load = found.met
          AND p.flags = '{}' AND 'tokens_per_s' <> ALL (p.barred)
      ) there
      CROSS JOIN LATERAL (SELECT
        ARRAY(SELECT DISTINCT f.flag FROM store.audit f JOIN store.points p USING (point_id)
              WHERE p.run_id = t.run_id AND NOT p.superseded AND found.met IS NULL
                AND (p.load < found.missed) IS NOT FALSE AND 'tokens_per_s' = ANY (f.bars) ORDER BY 1)
      ) barred (flags)
      WHERE t.origin = 'measured'
    computed:
      arrival: coalesce(found.arrival, t.settings ->> 'arrival')
      searched: coalesce(t.settings ->> 'search' = 'rate', false)
      rankable: t.status = 'succeeded' AND found.verified IS TRUE AND barred.flags = '{}'
      barred_by: barred.flags
      outcome: >-
        CASE WHEN coalesce((t.settings ->> 'slo_ttft_ms')::float8, 0)
                + coalesce((t.settings ->> 'slo_itl_ms')::float8, 0) = 0 THEN 'no_slo'
             WHEN found.met IS NOT NULL AND found.missed IS NOT NULL THEN 'bracketed'
             WHEN found.met = found.highest THEN 'met_at_highest'
             WHEN found.met IS NOT NULL THEN 'unproven_above'
             WHEN found.missed = found.lowest THEN 'none_met'
             ELSE 'unproven' END
      highest_load_met: found.met
      lowest_load_missed: found.missed
      points: found.points
      missed_below: coalesce(found.missed_below, '{}')
      met_above: coalesce(found.met_above, '{}')
      fewest_requests: there.fewest_requests
      slo_attainment_pct: there.slo_attainment_pct
      tokens_per_s: there.tokens_per_s
      goodput_tokens_per_s: there.goodput_tokens_per_s
      fairness: there.fairness
      joules_per_token: there.joules_per_token
      cost_per_million_tokens: >-
        nullif((t.settings ->> 'price_per_hour')::float8, 0) * 1e6 / 3600 / nullif(there.tokens_per_s, 0)
    columns:
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      arm: The run's arm.
      round: The run's round in its study.
      (labels): *labels
      tenants: Model servers on each device.
      arrival: >-
        How requests were sent. Loads are requests in flight if it is closed, and otherwise requests
        per second, both per device.
      searched: Whether a search chose the loads.
      rankable: The run succeeded, its mode was proven and barred_by is empty. Filter on this before comparing runs.
      outcome: >-
        bracketed (the capacity lies between the next two columns), met_at_highest (it is at least
        the highest load tried), unproven_above (at least highest_load_met: higher loads prove
        nothing, as when the load generator was saturated), none_met, unproven or no_slo.
      highest_load_met: >-
        The highest load that met the SLO in every trial and on every device, and whose throughput
        is not excluded. No lower load missed it, except those in missed_below.
      lowest_load_missed: The lowest load at which any tenant missed it, apart from missed_below.
      points: How many points the run measured.
      fewest_requests: >-
        The fewest that any tenant had in a point at highest_load_met. Few say little of a high
        percentile.
      slo_attainment_pct: The worst tenant's at highest_load_met, in its worst trial.
      tokens_per_s: Output tokens per second and device at highest_load_met.
      goodput_tokens_per_s: Those of them whose requests were within the SLO's limits.
      fairness: Jain's index at highest_load_met, as in points.
      joules_per_token: At highest_load_met, idle power included; NULL unless every point has it.
      cost_per_million_tokens: The run's price_per_hour over tokens_per_s; NULL without a price.
      barred_by: If no load counts, the audit flags that exclude its throughput below the first miss.
      missed_below: Loads that missed the SLO below all its passes, which outnumber them and so count.
      met_above: Loads that met the SLO above lowest_load_missed. They may be luck, and do not count.
