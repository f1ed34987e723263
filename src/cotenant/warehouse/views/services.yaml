# The metrics and verdicts of each service: in one point, and over the rounds of an arm.
views:
  service_points:
    grain: >-
      One row per service of a point, over its tenants. In a run that lists no services, each model
      is one. Key: point_id, service.
    from: >-
      results.points p JOIN store.runs r USING (run_id)
      CROSS JOIN LATERAL (
        SELECT coalesce(o.service, o.model, r.model) AS service,
               min(coalesce(o.kind, CASE WHEN o.tokens_per_s_summed IS NOT NULL THEN 'chat' END)) AS kind,
               min(coalesce(o.model, r.model)) AS model, count(*)::integer AS copies,
               sum(o.concurrency)::integer AS concurrency,
               {% for name in ("requests", "failed_requests") %}
               {{ total_sql("o." ~ name) }}::integer AS {{ name }},
               {% endfor %}
               {% for name in ("request_rate_per_s", "tokens_per_s", "goodput_tokens_per_s",
                               "requests_per_s", "inputs_per_s", "steps_per_s") %}
               {{ total_sql("o." ~ name) }} AS {{ name }},
               {% endfor %}
               {% for name in ("ttft", "itl", "latency") %}
               max(o.{{ name }}_p50_ms) AS {{ name }}_p50_ms, max(o.{{ name }}_p99_ms) AS {{ name }}_p99_ms,
               coalesce(min(o.slo_{{ name }}_ms), CASE WHEN min(o.kind) IS NULL THEN
                 nullif((r.settings ->> 'slo_{{ name }}_ms')::float8, 0) END) AS slo_{{ name }}_ms,
               {% endfor %}
               max(o.real_time_factor) AS real_time_factor,
               coalesce(min(o.slo_percentile), (r.settings ->> 'slo_percentile')::float8) AS slo_percentile,
               CASE WHEN count(*) = count(o.slo_attainment_pct) THEN min(o.slo_attainment_pct) END
                 AS slo_attainment_pct
        FROM store.tenant_points o WHERE o.point_id = p.point_id GROUP BY 1) t
      LEFT JOIN store.slo_verdicts v ON (v.point_id, v.service) = (p.point_id, t.service)
    computed:
      point_id: p.point_id
      run_id: p.run_id
      study_id: p.study_id
      arm: p.arm
      round: p.round
      mode: p.mode
      origin: p.origin
      device_kind: p.device_kind
      device: p.device
      trial: p.trial
      arrival: p.arrival
      load: p.load
      slo_percentile: >-
        CASE WHEN coalesce(t.slo_ttft_ms, t.slo_itl_ms, t.slo_latency_ms) IS NOT NULL
          THEN t.slo_percentile END
      slo_met: >-
        CASE WHEN v.point_id IS NOT NULL THEN v.met
             WHEN p.slo_met IS NOT NULL THEN t.slo_attainment_pct >= t.slo_percentile - 1e-9 END
      rankable: >-
        p.rankable OR p.verified AND p.arrival = 'services'
          AND EXISTS (SELECT FROM store.audit f WHERE f.point_id = p.point_id AND f.flag = ANY (p.flags))
          AND NOT EXISTS (
            SELECT FROM store.audit f WHERE (f.point_id, f.service) = (p.point_id, t.service)
              AND (f.flag = ANY (p.flags)
                OR f.bars @> ARRAY['tokens_per_s', 'goodput_tokens_per_s', 'ttft_p50_ms', 'itl_p50_ms']))
      barred: >-
        ARRAY(SELECT DISTINCT unnest(f.bars) FROM store.audit f
              WHERE f.point_id = p.point_id AND f.service IN ('', t.service) ORDER BY 1)
    columns:
      point_id: The point. Joins to points.
      service: The service's name.
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      arm: The run's arm.
      round: The run's round in its study.
      (labels): *labels
      device: The device.
      trial: The trial, from 1.
      arrival: As in points.
      load: The point's load, as in points.
      kind: &kind chat, embedding, rerank, transcription or batch. A metric of another kind is NULL.
      model: &model The model that it serves.
      copies: &copies Its tenants on the device.
      concurrency: The requests in flight on all its tenants; NULL in an open loop.
      request_rate_per_s: The mean rate offered to all its tenants; NULL in a closed loop.
      requests: Its successful measured requests.
      failed_requests: Its measured requests that failed.
      tokens_per_s: The sum of its tenants' tokens_per_s.
      goodput_tokens_per_s: The sum of its tenants' goodput_tokens_per_s.
      requests_per_s: The sum of its tenants' requests_per_s.
      inputs_per_s: The sum of its tenants' inputs_per_s.
      steps_per_s: The sum of its tenants' steps_per_s.
      real_time_factor: The highest real_time_factor of its tenants.
      ttft_p50_ms: The highest ttft_p50_ms of its tenants.
      ttft_p99_ms: The highest ttft_p99_ms of its tenants.
      itl_p50_ms: The highest itl_p50_ms of its tenants.
      itl_p99_ms: The highest itl_p99_ms of its tenants.
      latency_p50_ms: The highest latency_p50_ms of its tenants.
      latency_p99_ms: The highest latency_p99_ms of its tenants.
      slo_ttft_ms: The limit of its SLO on the time to first token; NULL if it has none.
      slo_itl_ms: The limit of its SLO on a request's mean time between tokens.
      slo_latency_ms: The limit of its SLO on a whole request's latency.
      slo_percentile: The percentage of each tenant's requests that must be within those limits.
      slo_attainment_pct: The percentage of its worst tenant's requests that were within them.
      slo_met: Whether each of its tenants met its SLO. NULL if it has none, or if that is not known.
      rankable: As in points, except that a flag that concerns only another service does not count.
      barred: The metrics that its audit flags exclude from ranking.

  service_results:
    grain: >-
      One row per service of an arm, load factor and latency that its SLO limits: against that limit
      and against the service alone, over all rounds. Only runs that list services have rows. Key:
      subject_id, scenario, arm, service, load, metric.
    from: store.service_results t LEFT JOIN store.studies s ON s.study_id = t.subject_id
    computed:
      study_id: s.study_id
    columns:
      subject_id: The study, or the lone run.
      study_id: The study; NULL for a lone run. Joins to studies.
      scenario: As in standings.
      arm: The arm. One whose name begins with alone_ ran this service alone.
      (labels): *labels
      tenants: Servers and jobs on the device.
      service: The service's name.
      kind: *kind
      model: *model
      copies: *copies
      load: The factor on each service's stated load.
      metric: >-
        ttft, itl or latency (of the whole request, which a service without an SLO has); or progress,
        for a batch job.
      percentile: The percentile of its SLO, or 50 if it has none.
      latency_ms: >-
        That percentile of the metric over its successful requests, for its worst tenant, trial and
        round.
      limit_ms: The limit of its SLO on the metric; NULL if it has none.
      met: >-
        Whether it met its whole SLO in every trial and round. NULL if it has none, or if that is not
        known.
      reason: How it missed its SLO, or why that is not known.
      requests: The fewest requests that one of its tenants had in a round.
      rounds: The deployments that it is based on.
      barred_by: The flags that exclude latency_ms. If there is one, do not rely on the value.
      baseline: The arm that ran it alone; NULL if there is none.
      alone_latency_ms: The baseline's latency_ms; NULL if that is excluded.
      alone_met: Whether it met its SLO alone.
      slowdown: >-
        How many times slower it was than alone: the geometric mean of each round's ratio of
        latencies, or for a batch job of the time for a step. NULL if either side is excluded.
      slowdown_low: Lower end of its 95% interval; NULL with one round.
      slowdown_high: Upper end of the slowdown's 95% interval.
      throughput_figure: "The unit of throughput: tokens_per_s, requests_per_s or steps_per_s."
      throughput: That of one copy, as the mean over rounds. NULL if it is excluded.
      alone_throughput: The baseline's throughput.
      throughput_ratio: throughput against alone, as the geometric mean of each round's ratio.
      note: Why its latency is uncertain, or why its throughput or its slowdown is missing.
