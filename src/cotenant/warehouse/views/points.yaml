# The metrics of each load level, for the device and for each tenant. Most are computed in
# cotenant.benchmark.metrics and stored as columns. The views add those that need other tables.
views:
  points:
    grain: >-
      One row per point: one load level in one trial of a run, on one device, all tenants together.
      Where they are of unlike kinds, its rates and latencies are NULL: see service_points.
      Key: point_id.
    from: >-
      store.points t JOIN store.attempts a USING (run_id, attempt) JOIN store.runs r USING (run_id)
      WHERE NOT t.superseded
    computed:
      study_id: r.study_id
      mode: r.mode
      origin: r.origin
      device_kind: r.device_kind
      tenants: r.tenants
      verified: a.verified
      flags: ARRAY(SELECT jsonb_object_keys(t.flags) ORDER BY 1)
      flag_reasons: t.flags
      rankable: >-
        (a.verified OR r.origin = 'imported') AND t.flags = '{}' AND NOT EXISTS (
          SELECT FROM store.audit f WHERE f.point_id = t.point_id
            AND f.bars @> ARRAY['tokens_per_s', 'goodput_tokens_per_s', 'ttft_p50_ms', 'itl_p50_ms'])
      round: r.round
      request_rate_per_s: CASE WHEN t.arrival NOT IN ('closed', 'services') THEN t.load END
      trials: coalesce(t.stated_trials, 1)
      cache_hit_pct: >-
        {{ cache_hit_pct_sql("t") }}
      worst_ttft_p99_ms: >-
        coalesce(t.stated_worst_ttft_p99_ms,
          (SELECT max(o.ttft_p99_ms) FROM store.tenant_points o WHERE o.point_id = t.point_id))
      worst_itl_p99_ms: >-
        coalesce(t.stated_worst_itl_p99_ms,
          (SELECT max(o.itl_p99_ms) FROM store.tenant_points o WHERE o.point_id = t.point_id))
      overheated_pct: >-
        {{ throttled_pct_sql("t", "a.clock_offset_ms", OVERHEATED_MASK) }}
      kv_cache_tokens: >-
        (SELECT CASE WHEN count(*) = count(o.kv_cache_tokens) THEN sum(o.kv_cache_tokens)::bigint END
         FROM store.tenant_points o WHERE o.point_id = t.point_id)
      audit_flags: ARRAY(SELECT DISTINCT f.flag FROM store.audit f WHERE f.point_id = t.point_id ORDER BY 1)
      barred: >-
        ARRAY(SELECT DISTINCT unnest(f.bars) FROM store.audit f WHERE f.point_id = t.point_id ORDER BY 1)
      slo_met: >-
        CASE WHEN EXISTS (SELECT FROM store.slo_verdicts v WHERE v.point_id = t.point_id)
               THEN (SELECT v.met FROM store.slo_verdicts v WHERE (v.point_id, v.service) = (t.point_id, ''))
             WHEN t.flags - ARRAY['errors', 'long_outputs', 'short_outputs', 'short_window'] = '{}'
               THEN t.slo_met END
      cost_per_million_tokens: >-
        CASE WHEN t.flags = '{}' AND NOT EXISTS (
          SELECT FROM store.audit f WHERE f.point_id = t.point_id AND 'tokens_per_s' = ANY (f.bars))
        THEN {{ cost_per_million_tokens_sql("r.settings", "t.tokens_per_s") }} END
      window_start: >-
        {{ timestamp_sql("t.window_start_ns") }}
      window_end: >-
        {{ timestamp_sql("t.window_end_ns") }}
      window_s: (t.window_end_ns - t.window_start_ns)::float8 / 1e9::float8
      other_cpu_cores: >-
        {{ other_cpu_cores_sql("t", "a.clock_offset_ms") }}
      arm: r.arm
      clock_offset_ms: a.clock_offset_ms
      throttled_pct: >-
        {{ throttled_pct_sql("t", "a.clock_offset_ms", THROTTLED_MASK) }}
    columns:
      point_id: The point.
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      attempt: *attempt
      (labels): *labels
      device: The device.
      tenants: Model servers on the device.
      trial: The trial, from 1.
      concurrency: Requests in flight on the whole device; NULL in an open loop.
      verified: Whether the mode was proven in force before and after this point's load.
      flags: >-
        What is wrong with the point: busy_host, errors, foreign_process, incomplete,
        load_not_reached, long_outputs, saturated_generator, short_outputs, short_window or
        unequal_kv_cache.
      flag_reasons: Each flag's reason in words.
      rankable: >-
        Whether the point is verified or imported, has no flags, and is not excluded as a whole by
        the audit. Single metrics may still be excluded: see barred.
      window_start: "Start of the common window: the last tenant's first measured request, or in an open loop its phase's start."
      window_end: "End of the common window: when the first tenant stopped sending."
      window_s: Length of the common window.
      start_spread_ms: Time between the first and the last tenant's start, as in window_start.
      edge_error_pct: >-
        The percentage by which requests cut by the window's edges move tokens_per_s from the steady
        rate. Negative means too low. It shrinks as the window grows. In an open loop, it is the
        percentage of tokens that came after the window, as a negative number.
      other_cpu_cores: >-
        The mean cores of a CPU device that anything but its tenants used during the window: the
        load generator, Airflow and other programs. The tenants had that much less.
      (figures): *figures
      arm: The run's arm. One mode may be several arms of a study.
      gpu_uuid: The physical GPU.
      energy_j: Energy of the whole physical GPU, in the part of the window that samples cover.
      energy_method: >-
        counter (the GPU's energy counter) or power_samples (power readings integrated over time).
      energy_coverage_pct: The percentage of the window that energy or power samples cover.
      power_mean_w: energy_j divided by the time that the samples cover.
      joules_per_token: >-
        power_mean_w divided by tokens_per_s, idle power included. NULL under 80% coverage.
      throttled_pct: >-
        The percentage of the window's samples in which power or heat held the GPU's clocks down.
      clock_offset_ms: >-
        Subtract it from the window's times to match device_samples. NULL if the load generator ran
        on the device's node.
      round: The run's round in its study.
      arrival: >-
        How requests were sent: closed (a loop), poisson, bursty or trace; or services, if each
        service had a load of its own.
      load: >-
        concurrency in a closed loop, the factor on the stated loads for services, and otherwise
        request_rate_per_s.
      request_rate_per_s: The mean rate offered to the whole device; NULL in a closed loop.
      trials: 1, or the number of trials of which an imported row is the mean.
      (service): *service
      slo_met: >-
        Whether every tenant met its SLO. NULL if there is none, or if the point proves nothing:
        its latencies are excluded, or a tenant had no request.
      worst_ttft_p99_ms: The highest ttft_p99_ms of any of its tenants.
      worst_itl_p99_ms: The highest itl_p99_ms of any of its tenants.
      fairness: >-
        Jain's index of the tenants' tokens per second, each relative to its share of the load: 1 if
        all are served alike, and 1/tenants if one gets everything. NULL for one tenant.
      cost_per_million_tokens: >-
        The cost of a million output tokens, from the run's price_per_hour and tokens_per_s. NULL
        without a price, or if the throughput is excluded.
      overlap_pct: >-
        The percentage of the time from the first start to the last finish in which every tenant had
        begun and none had finished. The cool-downs of services count in the audit, but not here.
      cache_hit_pct: The percentage of prompt tokens that were read from the prefix cache.
      generator_busy_pct: The percentage of one core that the load generator's busiest process used.
      send_lag_p99_ms: 99th percentile of the time by which requests were sent later than due.
      overheated_pct: >-
        As throttled_pct, but without the samples in which the power cap was the only cause.
      kv_cache_tokens: The KV caches of all its tenants together.
      audit_flags: Its flags in the view audit, once its run has ended.
      barred: The metrics that its audit flags exclude from ranking.
      concurrency_reached: Requests that were in flight on the device, averaged over the time of sending.
      rate_reached_per_s: Requests per second that were really sent.
      read_lag_p99_ms: >-
        99th percentile of the time for which a first token waited before the load generator read it.
      run_queue_wait_p99_ms: >-
        99th percentile of the time for which the load generator waited for a CPU while it sent a
        request and read its first token.
      generator_throttled_pct: >-
        The percentage of the load pod's CPU periods in which its CPU limit throttled it.
      (work rates): *work_rates

  tenant_points:
    grain: "One row per tenant of a point. Key: point_id, tenant."
    from: >-
      store.tenant_points t JOIN results.points p USING (point_id)
      LEFT JOIN LATERAL (
        SELECT avg(s.cpu_used_cores) AS cpu_used_cores, max(s.memory_used_mib) AS memory_peak_mib,
               avg(s.sm_utilization_pct) AS sm_utilization_pct,
               max(s.gpu_memory_used_mib) AS gpu_memory_peak_mib
        FROM store.device_samples s
        WHERE (s.run_id, s.tenant) = (p.run_id, t.tenant) AND s.device IN (p.device, 'host')
          AND {{ in_sample_window_sql("p.window_start", "p.window_end", "p.clock_offset_ms", CPU_SAMPLE_S) }}
      ) used ON true
    computed:
      run_id: p.run_id
      mode: p.mode
      origin: p.origin
      device_kind: p.device_kind
      cpu_used_cores: used.cpu_used_cores
      memory_peak_mib: used.memory_peak_mib
      sm_utilization_pct: used.sm_utilization_pct
      gpu_memory_peak_mib: used.gpu_memory_peak_mib
      service: coalesce(t.service, t.model)
      kind: coalesce(t.kind, CASE WHEN t.tokens_per_s_summed IS NOT NULL THEN 'chat' END)
    columns:
      point_id: The point. Joins to points.
      tenant: The tenant's name within its run.
      run_id: *run_id
      (labels): *labels
      share: The share of the device that it asked for. The mode decides what a share means.
      concurrency: Its own requests in flight.
      granted_cores: The cores that the mode lets it run on.
      cpu_limit_cores: Its CPU quota; NULL if it has none.
      memory_limit_mib: Its limit on the device's memory; NULL if it has none.
      threads: Its compute threads, one per core that it may use.
      cpu_used_cores: Mean CPU use over the samples inside the common window, less its first second.
      memory_peak_mib: Its highest resident memory in the same samples as cpu_used_cores.
      (figures): *figures
      compute_share: "What its share means for compute: whole, ceiling, floor or bookkeeping."
      memory_share: What its share means for memory, with the same values as compute_share.
      gpu_memory_mib: The GPU memory that the mode grants it, enforced or not.
      gpu_memory_seen_mib: The total that CUDA showed inside its container.
      sms: The SMs that CUDA showed inside its container.
      compute_limit_pct: The limit that was asked for, on kernel time (HAMi) or on SMs (MPS).
      sm_utilization_pct: >-
        The mean percentage of the time in which its kernels ran. NULL under MPS and MIG, where NVML
        cannot tell.
      gpu_memory_peak_mib: The most GPU memory that its processes held together, seen from outside.
      kv_cache_tokens: The size of its KV cache, as its engine reports it.
      prefix_cache_hit_tokens: Prompt tokens that its engine counted as hits during this point.
      prefix_cache_query_tokens: Prompt tokens that its engine looked up during this point.
      model: The workload that it serves.
      request_rate_per_s: The mean rate offered to it; NULL in a closed loop.
      (service): *service
      (work rates): *work_rates
      service: Its service's name. In a run that lists no services, its model's.
      kind: chat, embedding, rerank, transcription or batch. A metric of another kind is NULL.
      (slo): &slo
        slo_ttft_ms: The limit of its SLO on the time to first token; NULL if it has none.
        slo_itl_ms: The limit of its SLO on a request's mean time between tokens.
        slo_latency_ms: The limit of its SLO on a whole request's latency.
        slo_percentile: The percentage of its requests that must be within those limits.
