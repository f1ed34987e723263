# Power recordings, the models that were trained on them, and the tenants' estimated energy.
views:
  power_runs:
    grain: "One row per run of power_model that has samples to train on. Key: job_id."
    from: store.power_runs r JOIN store.power_recordings t ON t.job_id = r.recording_id
    computed:
      job_id: r.job_id
      recorded_by: r.recording_id
      machine_spec: t.details
      energy_sources: >-
        ARRAY(SELECT DISTINCT source FROM store.power_series s
              WHERE s.job_id = t.job_id AND source IS NOT NULL ORDER BY source)
    columns:
      job_id: The run. Joins to node_jobs.
      recorded_by: >-
        The run whose samples it trains on: itself, unless it only retrains. Joins to job_id of
        power_steps and power_samples.
      machine_id: The machine, by the name under which its models are published.
      node_type: The device's name and power limit. A model holds for machines of one type.
      device_kind: gpu or cpu. A CPU result says nothing about a GPU.
      device_name: The GPU's product name, or the CPU's model.
      power_limit_w: The GPU's enforced power limit.
      machine_spec: The node, its driver and the other versions.
      energy_sources: >-
        The sources that were read: nvml, rapl or prometheus.
      complete: Whether every planned step was recorded and checked.
      flags: The problems with its meters, each with the reason.

  power_steps:
    grain: >-
      One row per period of a power run under one load. Key: job_id, step.
    from: store.power_steps t
    computed:
      load: NULLIF(t.load, '')
      started_at: to_timestamp(t.start_s)
      ended_at: to_timestamp(t.end_s)
    columns:
      job_id: &recorder The run that recorded it. Joins to power_runs.
      step: Its number, from 1.
      kind: idle, stress or rest.
      load: The load of a stress step, such as compute, stream or serving.
      level: A kernel's duty cycle in percent, stress-ng's workers, or the requests in flight.
      locked_core_mhz: The clock that was set; NULL where the device chose its own.
      started_at: When it began, by the node's clock.
      ended_at: When it ended.
      work: What the stress got done, in work_unit. It only shows that the stress ran.
      work_unit: rounds, bogo ops or requests.

  power_samples:
    grain: >-
      One row per reading of a meter or a feature, as it was read.
      Key: job_id, series, sampled_at.
    from: store.power_samples t JOIN store.power_series s USING (job_id, series)
    computed:
      name: s.name
      source: s.source
      scope: s.scope
      third_party: s.third_party
      is_counter: s.is_counter
      sampled_at: to_timestamp(t.time_s)
      step: >-
        (SELECT min(step) FROM store.power_steps p
         WHERE p.job_id = t.job_id AND t.time_s >= p.start_s AND t.time_s < p.end_s)
      power_w: CASE WHEN s.source IS NOT NULL AND NOT s.is_counter THEN t.value END
      energy_counter_j: CASE WHEN s.source IS NOT NULL AND s.is_counter THEN t.value END
      feature_value: CASE WHEN s.source IS NULL THEN t.value END
    columns:
      job_id: *recorder
      series: The number of the meter or feature within its run.
      name: The meter's component, such as gpu or dram, or the feature's name.
      source: >-
        A meter's source: nvml, rapl or prometheus. NULL for a feature.
      scope: >-
        A feature's scope: all, or background for the part that is not the run's own load.
      third_party: Whether the feature comes from a Prometheus query.
      is_counter: Whether the series is a cumulative counter, of which you must take differences.
      sampled_at: When it was read, by the node's clock or Prometheus's.
      step: The step that it falls in; NULL between two. Joins to power_steps.
      power_w: The reading of a meter that gives power.
      energy_counter_j: The reading of a meter that counts energy.
      feature_value: The reading of a feature, whose name has its unit.

  power_trainings:
    grain: >-
      One row per meter that a power run has trained on. Key: job_id, energy_source, component.
    from: store.power_trainings t
    computed:
      machine_id: t.machine ->> 'machine_id'
      node_type: t.machine ->> 'node_type'
      device_kind: t.machine ->> 'device_kind'
      training_rows: >-
        (SELECT count(*) FROM store.power_training_rows r
         WHERE (r.job_id, r.energy_source, r.component) = (t.job_id, t.energy_source, t.component))
      notes: array_remove(t.notes || t.isolation_note, NULL)
      idle_profile: t.idle
    columns:
      (meter): &meter
        job_id: The power run that trained, or retrained. Joins to node_jobs.
        energy_source: "nvml, rapl or prometheus."
        component: What the meter measures, such as gpu, package or dram.
      (machine): &of_a_machine
        machine_id: The machine that was recorded.
        node_type: The device and its power limit. A model holds for machines of this type only.
        device_kind: gpu or cpu. A CPU result says nothing about a GPU.
      machine: The machine's whole spec.
      extractor: >-
        How samples were turned into training rows: default or smooth.
      training_rows: How many rows the extractor made.
      features: The features that the training rows have.
      failure: Why no training row could be made for the meter.
      isolator: >-
        How idle and background power were removed: none, min, profile or trainer. NULL until that
        step has run.
      isolation_failure: Why no DynPower (dynamic power) could be derived.
      idle_profile: The idle power that the isolator subtracted, in watts at each pair of clocks.
      notes: What was left out, and what else a reader should know.
      extracted_at: When the rows were made.

  power_training_rows:
    grain: >-
      One row per interval of a meter's readings that models were trained on. Key: job_id,
      energy_source, component, row_number.
    from: store.power_training_rows t
    computed:
      ended_at: to_timestamp(t.ended_s)
    columns:
      (meter): *meter
      row_number: Its place in time, from 1.
      step: The number of the step in which it lies.
      kind: "idle, stress or rest."
      workload: The load and its level, whatever the clocks.
      ended_at: When the interval ended.
      power_w: The measured mean power, which is AbsPower's label.
      dynamic_power_w: The power that remains after isolation, which is DynPower's label.
      features: Each feature's mean or rate, by name.
      background: >-
        For some features, the part that is due to programs that also ran while the device was idle.

  power_models:
    grain: >-
      One row per candidate model, failed ones too: a job's meter, output, feature group and
      trainer. Key: model_id.
    from: store.power_models t JOIN store.power_trainings d USING (job_id, energy_source, component)
    computed:
      extractor: d.extractor
      isolator: CASE WHEN t.output = 'DynPower' THEN d.isolator END
      origin: "'measured'::text"
      machine_id: d.machine ->> 'machine_id'
      node_type: d.machine ->> 'node_type'
      device_kind: d.machine ->> 'device_kind'
      machine: d.machine
    columns:
      model_id: The model.
      (meter): *meter
      output: AbsPower (the whole power) or DynPower (the power that remains after isolation).
      feature_group: The name of its set of features.
      trainer: The kind of model.
      features: What it predicts from.
      status: trained or failed.
      gate: >-
        passed, failed, or not_gated if there were too few workloads to hold any out. NULL if its
        training failed. Only a model that passed is published and used.
      reason: Why its training failed, or why it did not pass.
      chosen: >-
        Whether it is the best model of its meter and output. If no model passed the gate, the
        chosen one has not passed it either.
      extrapolates_wildly: >-
        Whether it predicts absurd watts for mixes of the loads. Such a model is never chosen.
      held_out_mae_w: >-
        Mean absolute error on clusters of workloads that it had not seen. This is the error to use.
      held_out_mape_pct: >-
        Mean absolute percentage error on the held-out clusters. It says little for DynPower, whose
        watts may be near 0.
      baseline_mae_w: >-
        The held_out_mae_w of a baseline that always predicts the other clusters' mean.
      training_mae_w: Mean absolute error on its own training rows, which is too optimistic.
      training_mape_pct: Mean absolute percentage error on its own training rows.
      workloads: The number of different stress workloads.
      clusters: The number of clusters of workloads that were held out in turn.
      extractor: >-
        How samples were turned into training rows: default or smooth.
      isolator: >-
        The isolator of a DynPower model: none, min, profile or trainer.
      origin: The origin of its training rows. What it predicts is an estimate.
      (machine): *of_a_machine
      machine: The machine's whole spec.
      trained_at: When it was stored.

  power_model_files:
    grain: "One row per trained model. Key: model_id."
    from: store.power_models t WHERE t.content IS NOT NULL
    columns:
      model_id: The model. Joins to power_models.
      content: The model as JSON, as cotenant power export writes it.

  power_predictions:
    grain: "One row per held-out training row of a chosen model. Key: model_id, row_number."
    from: store.power_predictions t JOIN store.power_models m USING (model_id)
    computed:
      job_id: m.job_id
      energy_source: m.energy_source
      component: m.component
      output: m.output
    columns:
      model_id: The model. Joins to power_models.
      row_number: With the meter, joins to power_training_rows.
      (meter): *meter
      output: AbsPower or DynPower.
      workload: The row's workload.
      cluster: Its cluster of similar workloads, from 1.
      measured_w: The measured power, which is the row's label.
      predicted_w: >-
        The power predicted by a model with the same trainer and features that was fitted without
        this cluster. It is an estimate.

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
      is_estimate: >-
        Always true, since no meter reads a part. origin refers to the point's total energy.
      energy_j: >-
        This part's energy; NULL if it cannot be estimated. A tenant's energy is that above idle,
        and excludes any of its use that is in the unattributed part.
      energy_pct: energy_j, in percent of the point's measured energy.
      power_mean_w: energy_j, divided by the time that the samples cover.
      dynamic_joules_per_token: >-
        A tenant's power_mean_w divided by its own tokens_per_s, so without idle power. NULL if more
        than 5% of the energy above idle is unattributed, or if the point's throughput is excluded.
      reason: Why energy_j is NULL, or why some energy is unattributed; the largest cause first.
      measured_power_w: >-
        The whole GPU's mean power, as in points.power_mean_w. It is repeated in each of a point's
        rows.
      predicted_power_w: The model's prediction of measured_power_w, from the GPU's use and clocks.
      model_id: The model that the split is based on. Joins to power_models.
      model_job_id: The power run that trained the model. Joins to node_jobs.
      model_trainer: The model's trainer.
      model_node_type: The GPU and power limit that the model was trained on.
      model_mae_w: The model's mean absolute error on workloads that were held out of its training.
      model_caveat: Why the model may not suit this point.

  power_pushes:
    grain: "One row per file of a power run in an object store. Key: job_id, conn_id, uri."
    from: store.power_pushes t
    columns:
      job_id: The power run. Joins to node_jobs.
      conn_id: The Airflow connection of the store.
      uri: The file's bucket and key.
      kind: "machine, steps, samples, model or index."
      size_bytes: Its size.
      sha256: The SHA-256 of its content.
      pushed_at: When the store last took this content; NULL if it never has.
      failure: Why the latest push did not deliver it.
