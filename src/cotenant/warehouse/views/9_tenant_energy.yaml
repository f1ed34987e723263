views:
  tenant_energy:
    grain: >-
      One row per part of a GPU point's measured energy: idle, each tenant, and the unattributed
      rest. A point's rows add up to points.energy_j. Key: point_id, part, tenant.
    from: >-
      results.points p
      LEFT JOIN store.energy_splits s ON (s.point_id, s.energy_j) = (p.point_id, p.energy_j)
      CROSS JOIN LATERAL (
        SELECT 'idle' AS part, NULL::text AS tenant, s.idle_j AS energy_j,
               NULL::float8 AS tokens_per_s
        UNION ALL
        SELECT 'tenant', o.tenant, (s.tenant_j ->> o.tenant)::float8, o.tokens_per_s
        FROM store.tenant_points o WHERE o.point_id = p.point_id
        UNION ALL
        SELECT 'unattributed', NULL, coalesce(s.unattributed_j, p.energy_j), NULL) t
      WHERE p.energy_j IS NOT NULL
    computed:
      point_id: p.point_id
      run_id: p.run_id
      study_id: p.study_id
      arm: p.arm
      mode: p.mode
      origin: p.origin
      device_kind: p.device_kind
      verified: p.verified
      load: p.load
      is_estimate: "true"
      energy_pct: 100 * t.energy_j / nullif(p.energy_j, 0)
      power_mean_w: p.power_mean_w * t.energy_j / nullif(p.energy_j, 0)
      dynamic_joules_per_token: >-
        CASE WHEN s.unattributed_j <= 0.05 * (p.energy_j - s.idle_j) AND 'tokens_per_s' <> ALL (p.barred)
          THEN p.power_mean_w * t.energy_j / nullif(p.energy_j * t.tokens_per_s, 0) END
      reason: >-
        CASE WHEN t.part = 'unattributed' OR t.energy_j IS NULL THEN
          CASE WHEN s.point_id IS NULL THEN 'no power model has been applied to this point'
               ELSE s.reason END END
      measured_power_w: p.power_mean_w
      predicted_power_w: s.predicted_w
      model_id: s.model_id
      model_job_id: s.model_job_id
      model_trainer: s.model_trainer
      model_node_type: s.model_node_type
      model_mae_w: s.model_mae_w
      model_caveat: s.model_caveat
    columns:
      point_id: The point. Joins to points.
      part: "idle, tenant or unattributed."
      tenant: The tenant; NULL in the other two parts. With point_id, joins to tenant_points.
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      arm: The run's arm.
      (labels): *labels
      verified: As in points.
      load: As in points.
      is_estimate: Always true. origin is that of the whole; no meter reads a part.
      energy_j: >-
        This part's energy; NULL if it cannot be told. A tenant's is above idle, and leaves out
        whatever of its own is in the unattributed part.
      energy_pct: That, of the point's measured energy.
      power_mean_w: That, over the time that the samples cover.
      dynamic_joules_per_token: >-
        A tenant's power_mean_w over its own tokens_per_s, so without idle. NULL if more than 5% of
        the energy above idle is unattributed, or if the point's throughput is excluded.
      reason: Why energy_j is NULL, or why some energy is unattributed; the largest cause first.
      measured_power_w: The whole GPU's, as points.power_mean_w. Repeated in each of a point's rows.
      predicted_power_w: What the model predicts for that, from the GPU's use and clocks.
      model_id: The model that the split rests on. Joins to power_models.
      model_job_id: The power run that trained it. Joins to node_jobs.
      model_trainer: Its trainer.
      model_node_type: The GPU and power limit that it was trained on.
      model_mae_w: Its mean absolute error on workloads that were held out of its training.
      model_caveat: What speaks against using it here.

  power_pushes:
    grain: "One row per file of a power run in an object store. Key: job_id, conn_id, uri."
    from: store.power_pushes t
    columns:
      job_id: The power run. Joins to node_jobs.
      conn_id: The Airflow connection of the store.
      uri: The file's bucket and key.
      kind: "machine, steps, samples, model or index."
      size_bytes: Its size.
      sha256: Of its content.
      pushed_at: When the store last took this content; NULL if it never has.
      failure: Why the latest push did not deliver it.
