# Studies, runs and their attempts, with their evidence, raw files and interruptions.
views:
  studies:
    grain: "One row per study: one run of compare_modes. Key: study_id."
    from: store.studies t
    computed:
      modes: ARRAY(SELECT jsonb_array_elements_text(t.settings -> 'modes'))
      rounds: (t.settings ->> 'rounds')::integer
      planned_runs: (SELECT count(*) FROM store.study_slots s WHERE s.study_id = t.study_id)
      succeeded_runs: >-
        (SELECT count(*) FROM store.runs r WHERE r.study_id = t.study_id AND r.status = 'succeeded')
      arms: ARRAY(SELECT jsonb_array_elements_text(coalesce(t.settings -> 'arms', t.settings -> 'modes')))
      skipped_arms: coalesce(t.skipped_arms, '{}')
    columns:
      study_id: The study.
      dag_run_id: Its run id in Airflow.
      status: >-
        running, succeeded (every planned run succeeded, and every search is settled), failed, or
        stopped (by a person).
      failure: Why it failed, or that it was stopped and what had finished.
      modes: The mode of each arm.
      rounds: How often each mode is deployed.
      planned_runs: Arms times rounds. A search for the most tenants adds each run as it chooses it.
      succeeded_runs: How many of the planned runs have succeeded.
      settings: Every param, as it was really used.
      started_at: When it was planned.
      ended_at: When it ended.
      arms: The arms' names, in the order of modes.
      skipped_arms: Arms that were not asked for by name and could not run, each with the reason.
      origin: "measured, imported or simulated."
      name: The name of an imported study.
      credit: The authors of an imported study's results. Keep this credit with any copy or chart.
      estimated_device_s: How long it was expected to hold its devices, before it started.

  latest_study:
    grain: "One row, for the study that was planned or imported last. Key: study_id."
    from: >-
      (SELECT s.study_id FROM store.studies s LEFT JOIN store.imports i ON i.subject_id = s.study_id
        ORDER BY greatest(s.started_at, i.imported_at) DESC, s.study_id LIMIT 1) t
    columns:
      study_id: The study. Joins to studies.

  runs:
    grain: "One row per run: one deployment of one mode, one DAG run. Key: run_id."
    from: store.runs t JOIN store.attempts a USING (run_id, attempt)
    computed:
      verified: >-
        a.verified AND NOT EXISTS (
          SELECT FROM store.points p JOIN store.attempts pa USING (run_id, attempt)
          WHERE p.run_id = t.run_id AND NOT p.superseded AND NOT pa.verified)
      stored_points: (SELECT count(*) FROM store.points p WHERE p.run_id = t.run_id AND NOT p.superseded)
      versions: a.versions
      fingerprints: a.fingerprints
      load_node: a.load_node
      clock_offset_ms: a.clock_offset_ms
      clock_uncertainty_ms: a.clock_uncertainty_ms
    columns:
      run_id: The run.
      study_id: Its study; NULL for a run that was triggered alone. Joins to studies.
      arm: The name of its configuration within its study.
      round: Its round in the study, from 1.
      attempt: Its latest attempt, from 1. Clearing or retrying the DAG run starts another.
      (labels): *labels
      status: >-
        running, succeeded (every point is stored, valid and verified, and no fault trial is
        missing or inconclusive), failed, or stopped (by a person).
      failure: Why it failed, or that it was stopped and what had finished.
      verified: Whether every evidence check held, before and after the load of every point.
      site: Where it ran.
      node: The Kubernetes node.
      device: The device on that node; for several GPUs, their names with commas between.
      model: >-
        The workload's name. If the tenants serve different ones, their names separated by commas.
      model_revision: >-
        The model's revision on the hub, if the workload pins one. Several are listed in the order
        of model.
      engine: The model server.
      prefix_caching: Whether the engine's prefix cache is on.
      load_shares_device: Whether the load generator could use the cores being measured.
      tenants: Model servers on each device.
      usable_cores: The cores that all tenants together may use, after pinning and quotas.
      planned_points: Levels times trials times devices.
      stored_points: How many of the planned points are stored.
      settings: Every param, as it was really used.
      versions: Programs, images and hardware by name, each as last observed.
      fingerprints: The SHA-256 of every template and pod program of the latest attempt, by file.
      dag_id: Its DAG in Airflow.
      dag_run_id: Its run id in Airflow.
      started_at: When it first got the node.
      ended_at: When its latest attempt ended.
      gpus: How many GPUs it measures at once; NULL on a CPU.
      execution: graph or eager; NULL on a CPU.
      load_node: Where the load generator of its latest attempt ran.
      clock_offset_ms: >-
        How far the load generator's clock was ahead of the device's. NULL if they shared a node.
      clock_uncertainty_ms: The maximum error of clock_offset_ms.
      deviations: How it departs from the published study that its suite repeats; else NULL.
      planned_fault_trials: The faults that apply, times the kinds of victim, times their trials.
      trace_left_out: >-
        How many of its trace's requests were dropped for exceeding trace_max_tokens; NULL without a
        trace.

  attempts:
    grain: "One row per attempt at a run. Key: run_id, attempt."
    from: store.attempts t
    columns:
      run_id: *run_id
      attempt: The attempt, from 1. Each has pods and evidence of its own.
      verified: Whether every evidence check held, before and after its load.
      failure: Why the run was not complete when this attempt ended.
      started_at: When it got the node.
      ended_at: When it ended, or was found dead.

  evidence:
    grain: >-
      One row per check of a tenant at one stage. Key: run_id, attempt, stage, tenant, check_name.
    from: store.evidence t
    columns:
      run_id: *run_id
      attempt: *attempt
      stage: before or after the load.
      tenant: The tenant that was observed.
      check_name: The check, by its name in the manual.
      verdict: holds, violated or inconclusive. Only holds shows that the mode was in force.
      expected: What the mode promises.
      observed: What was found.
      raw: The raw output from which the observed value was read.
      observed_at: When it was stored.

  artifacts:
    grain: "One row per raw file of a run. Key: run_id, attempt, name."
    from: store.artifacts t
    columns:
      run_id: *run_id
      attempt: *attempt
      name: Its path within the attempt's folder.
      kind: "plan, manifest, records (of one phase), aiperf (its own export), samples, observation or log."
      uri: Where it is stored.
      size_bytes: Its size.
      sha256: Its SHA-256.
      stored_at: When it was stored.

  interruptions:
    grain: >-
      One row each time that a DAG run was stopped, cut off or resumed. Key: subject_id,
      clear_number, event.
    from: store.run_events t WHERE t.event IN ('stopped', 'cut_off', 'resumed')
    columns:
      subject_id: >-
        The study, run, node job or simulation. If that never began, no other view has this id.
      dag_id: The DAG.
      dag_run_id: Airflow's id of the DAG run.
      clear_number: How often the DAG run had been cleared by then, by a person or by resuming.
      event: >-
        stopped (by a person), cut_off (a process, pod or service that it needs went away) or
        resumed (it began another attempt by itself).
      cause: What happened, in words.
      noted_at: When it was recorded.
