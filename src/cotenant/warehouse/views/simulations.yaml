# The results of the simulators. Nothing here is measured, and no view of measurements reads it.
of_simulations:
  - &simulation_id The simulation. Joins to simulations.
  - &origin Always simulated.
  - &case
    simulation_id: *simulation_id
    case_number: Its place in the grid, from 0.
    origin: *origin
    device_kind: >-
      cpu if it is based on measurements of CPU cores, which say nothing about a GPU; else gpu.
  - &mode The mode whose measured behaviour was used. In ideal, sharing costs nothing.
  - &placement
    pods: The pod list.
    mode: *mode
    policy: How each pod's node was chosen.
    repeat: The repeat, from 0. Compare policies by their means over repeats.
    seed: The random seed, which fixes the order of the pods and of the nodes.
  - &amounts
    gpus: All GPUs. allocated_gpus, idle_gpus and unknown_gpus add up to it.
    allocated_gpus: GPUs that pods have asked for and been given, whether or not they use them.
    idle_gpus: GPUs that no pod holds.
    unknown_gpus: GPUs that are held or offered in a way that was not understood.
    stranded_gpus: >-
      The idle GPUs that a pod would not fit in, averaged over the cluster's pods that may use them.
    unusable_gpus: The idle GPUs that none of the cluster's pods could use.

views:
  simulations:
    grain: "One row per sweep's DAG run, or per plan command that was saved. Key: simulation_id."
    from: store.simulations t
    computed:
      origin: "'simulated'::text"
      modes: >-
        ARRAY(SELECT DISTINCT c.settings ->> 'mode' FROM store.simulation_cases c
              WHERE c.simulation_id = t.simulation_id ORDER BY 1)
      stored_cases: >-
        (SELECT count(*)::integer FROM store.simulation_cases c
         WHERE c.simulation_id = t.simulation_id)
    columns:
      simulation_id: The simulation.
      kind: "place, burst or size."
      origin: *origin
      device_kind: cpu if any case is based on measurements of CPU cores; else gpu.
      status: "running, succeeded, failed or stopped. Until it has succeeded, cases are missing."
      failure: Why it failed.
      modes: The modes of its stored cases.
      planned_cases: The number of cases in its grid.
      stored_cases: How many of the planned cases are stored.
      settings: Its options, with their defaults.
      behaviours: Each mode's measured shares and slowdowns, as they were when it began.
      run_ids: The runs that it is based on. Each joins to runs.
      notes: What was left out or assumed.
      dag_id: Its DAG; NULL if a command saved it.
      dag_run_id: Airflow's id of its DAG run.
      started_at: When it began, or was saved.
      ended_at: When it last ended.

  simulation_inputs:
    grain: "One row per input file of a simulation. Key: simulation_id, position."
    from: store.simulation_inputs t
    computed:
      origin: "'simulated'::text"
    columns:
      simulation_id: *simulation_id
      position: Its place among the inputs, from 1.
      origin: *origin
      param: The param or option that named it.
      name: Its name, as given.
      sha256: >-
        The SHA-256 of its content. A cluster snapshot is first reduced to the fields that are read.
      size_bytes: The size of the content that was hashed.

  simulation_cases:
    grain: >-
      One row per case of any simulation, with its results as JSON. The views placements, bursts and
      fleet_sizes have them as columns. Key: simulation_id, case_number.
    from: store.simulation_cases t
    computed:
      origin: "'simulated'::text"
    columns:
      (case): *case
      settings: What was simulated.
      figures: Every resulting metric.
      curve: >-
        A list of rows: a placement's curve, or a fleet's groups. It is empty for a burst.

  placements:
    grain: >-
      One row per repeat of a placement policy, on one pod list under one mode.
      Key: simulation_id, case_number.
    from: >-
      (SELECT simulation_id, case_number, 'simulated'::text AS origin, device_kind, s.*, f.*
       FROM store.simulation_cases,
            json_to_record(settings) s (
                pods text, mode text, policy text, repeat integer, seed bigint),
            json_to_record(figures) f (
                allocation_at_100 float8, allocation_at_130 float8, fragmentation_at_100 float8,
                fragmentation_at_130 float8, sharing_loss_at_100 float8, work_at_100 float8,
                slowdown_at_100 float8)
       WHERE kind = 'place') t
    columns:
      (case): *case
      (placement): *placement
      allocation_at_100: Percent of GPU capacity that is allocated when 100% of it has been asked for.
      allocation_at_130: >-
        Percent of GPU capacity that is allocated when 130% of it has been asked for.
      fragmentation_at_100: >-
        Percent of GPU capacity that is free, yet of no use to the typical pod, at 100% demand.
      fragmentation_at_130: >-
        Percent of GPU capacity that is free, yet of no use to the typical pod, at 130% demand.
      sharing_loss_at_100: Percent of GPU capacity that pods take beyond their requests, under the mode.
      work_at_100: allocation_at_100, less the work that pods lose to the mode's slowdown.
      slowdown_at_100: >-
        The mean slowdown of the placed GPU pods, relative to having a GPU of their own.

  placement_curves:
    grain: >-
      One row per whole percent of arrived demand, in each row of placements.
      Key: simulation_id, case_number, arrived_pct.
    from: >-
      (SELECT simulation_id, case_number, 'simulated'::text AS origin, device_kind, s.*, p.*
       FROM store.simulation_cases,
            json_to_record(settings) s (
                pods text, mode text, policy text, repeat integer, seed bigint),
            json_to_recordset(curve) p (
                arrived_pct integer, allocation_pct float8, fragmentation_pct float8,
                fragmentation_no_gpu_wanted_pct float8, fragmentation_gpu_type_pct float8,
                fragmentation_cpu_short_pct float8, fragmentation_too_few_gpus_pct float8,
                fragmentation_slivers_pct float8, fragmentation_tenant_limit_pct float8,
                taken_pct float8, sharing_loss_pct float8, work_pct float8, slowdown float8)
       WHERE kind = 'place') t
    columns:
      (case): *case
      (placement): *placement
      arrived_pct: >-
        The demand that has arrived. This and the other _pct columns are in percent of GPU capacity.
      allocation_pct: The requests of the pods that were placed.
      fragmentation_pct: >-
        Capacity that is free, yet of no use to the typical pod. The next six columns add up to it.
      fragmentation_no_gpu_wanted_pct: Fragmentation because the pod wants no GPU.
      fragmentation_gpu_type_pct: >-
        Fragmentation because the pod does not accept the node's GPU model.
      fragmentation_cpu_short_pct: Fragmentation because the node has too little free CPU.
      fragmentation_too_few_gpus_pct: >-
        Fragmentation because the node has room on fewer GPUs than the pod needs.
      fragmentation_slivers_pct: >-
        Fragmentation because the free part of a GPU is less than the pod's share.
      fragmentation_tenant_limit_pct: >-
        Fragmentation because the GPU already has as many tenants as the mode was measured with.
      taken_pct: What the mode gave the placed pods, with its rounding and overhead.
      sharing_loss_pct: taken_pct less allocation_pct.
      work_pct: allocation_pct, less the work that pods lose to the mode's slowdown.
      slowdown: >-
        The mean slowdown factor of the placed GPU pods, relative to having a GPU of their own.

  bursts:
    grain: "One row per point of a queueing sweep's grid. Key: simulation_id, case_number."
    from: >-
      (SELECT simulation_id, case_number, 'simulated'::text AS origin, device_kind, s.*, f.*
       FROM store.simulation_cases,
            json_to_record(settings) s (
                jobs_file text, dataset text, total_jobs integer, job_runtime float8,
                arrival_rate float8, cv_factor float8, fractional_pct float8, seed bigint,
                mode text, cluster_size integer, gpus_per_node integer, cpus_per_node integer,
                warmup_jobs integer, waiting_policy text, waiting_factor float8,
                waiting_budget float8, sched_alg text, binpack_alg text, loop integer,
                backfill integer, clip_time float8, predict_wait integer,
                time_estimator_error float8, max_queue_length integer, long_job_thres float8,
                preempt_cloud_ratio float8, data_gravity float8),
            json_to_record(figures) f (
                cloud_jobs integer, total_cloud_cost float8, avg_cloud_cost float8,
                saving_pct float8, uncharged_trial_cost float8, avg_wait float8, "90_wait" float8,
                "99_wait_uncapped" float8, avg_jct float8, "90_jct" float8, "99_jct" float8,
                cluster_utilization float8, system_utilization float8, useful_utilization float8,
                avg_slowdown float8)
       WHERE kind = 'burst') t
    computed:
      avg_wait_h: t.avg_wait
      p90_wait_h: t."90_wait"
      p99_wait_h: t."99_wait_uncapped"
      avg_jct_h: t.avg_jct
      p90_jct_h: t."90_jct"
      p99_jct_h: t."99_jct"
    columns:
      (case): *case
      jobs_file: The job list or trace; NULL if none was read.
      dataset: Where the jobs came from.
      total_jobs: How many jobs were simulated.
      job_runtime: The jobs' mean runtime in hours, if runtimes were generated.
      arrival_rate: Jobs an hour, if arrivals were generated.
      cv_factor: The coefficient of variation of the generated times between arrivals.
      fractional_pct: >-
        The percentage of one-GPU jobs that were changed to ask for a fraction of a GPU.
      seed: The random seed.
      mode: *mode
      cluster_size: The number of nodes.
      gpus_per_node: The GPUs of each node.
      cpus_per_node: The CPUs of each node.
      warmup_jobs: The number of jobs at each end of the list that were simulated but not counted.
      waiting_policy: How long a job may queue before it goes to the cloud.
      waiting_factor: The factor of the waiting policy.
      waiting_budget: >-
        The share of the mean runtime from which waiting_factor was derived, if it was.
      sched_alg: The order of the queue.
      binpack_alg: How a job's nodes were chosen.
      loop: 1 if a job that did not fit was passed over.
      backfill: 1 if GPUs were reserved for the queue's head.
      clip_time: >-
        The longest wait that any policy allowed, in hours. In this and the following settings, -1
        means off.
      predict_wait: 1 if a job that timed out is booked as if it had gone at once.
      time_estimator_error: The error in predicted runtimes, in percent.
      max_queue_length: The queue length beyond which jobs went to the cloud.
      long_job_thres: The runtime in hours below which a job went to the cloud at once.
      preempt_cloud_ratio: >-
        The multiple of its remaining wait that a job was allowed after its trial run in the cloud.
      data_gravity: The hours that a cloud job spent fetching its data.
      cloud_jobs: How many of all the jobs ended in the cloud.
      total_cloud_cost: >-
        The cloud cost of the counted jobs in GPU-hours, with 53 CPUs priced as one GPU.
      avg_cloud_cost: total_cloud_cost per hour of the counted period.
      saving_pct: The cloud cost that was saved, against the same jobs with no waiting.
      uncharged_trial_cost: >-
        The cost of the cloud trial runs of jobs that ended in the cloud, which total_cloud_cost
        leaves out.
      avg_wait_h: The mean time from arrival to the final start.
      p90_wait_h: The 90th percentile of the wait.
      p99_wait_h: >-
        The 99th percentile of the wait, without the cap of 24 hours that the command's 99_wait has.
      avg_jct_h: The mean time from arrival to completion.
      p90_jct_h: The 90th percentile of the time to completion.
      p99_jct_h: The 99th percentile of the time to completion.
      cluster_utilization: The fraction of the cluster's GPU-hours that jobs held, from 0 to 1.
      system_utilization: cluster_utilization, with the cloud's GPU-hours added.
      useful_utilization: >-
        As cluster_utilization, but counting only what the local jobs asked for, at the speed that
        they got.
      avg_slowdown: The mean slowdown of the local jobs that asked for a fraction of a GPU.

  fleet_sizes:
    grain: >-
      One row per sharing configuration, for one demand. Key: simulation_id, case_number.
    from: >-
      (SELECT simulation_id, case_number, 'simulated'::text AS origin, device_kind,
              curve::jsonb AS groups, s.*, f.*
       FROM store.simulation_cases,
            json_to_record(settings) s (
                arm text, mode text, tenants integer, device text, basis text),
            json_to_record(figures) f (
                verdict text, best_of_mode boolean, recommended boolean, gpus float8,
                gpus_low float8, gpus_high float8, gpus_at_most float8, replicas float8,
                cost_per_hour float8, cost_per_hour_low float8, cost_per_hour_high float8,
                cost_per_million_tokens float8, energy_kwh_per_day float8,
                energy_kwh_per_day_low float8, energy_kwh_per_day_high float8, headroom_pct float8,
                headroom_pct_low float8, headroom_pct_high float8, headroom_is_lower_bound boolean,
                tau_minutes float8, reason text, caveats text[], gap_runs text[], run_ids uuid[],
                credit text, gpus_likely float8, confidence_pct float8, margin_pct float8,
                label text, error_pct float8, optimality_gap_pct float8)
       WHERE kind = 'size') t
    columns:
      (case): *case
      arm: The sharing configuration, or those that a packed fleet combines.
      mode: Its mode, or its modes joined by +.
      tenants: Model servers on each device; NULL if that differs between models.
      device: The device that was measured.
      basis: Whether the results that it is based on were measured or imported.
      verdict: "fits, risky, misses_slo or not_measured."
      best_of_mode: >-
        Whether it is the best configuration that fits, among those of its mode and device.
      recommended: Whether it is the best of all the configurations that fit and can be compared.
      gpus: >-
        The devices to buy, at confidence_pct or with margin_pct. An older plan, whose gpus_likely
        and label are NULL, has the likeliest count here and the count to buy in gpus_high.
      gpus_low: &low The lower end of the range that the rounds allow; NULL if they do not bound it.
      gpus_high: &high The upper end of the range that the rounds allow.
      gpus_at_most: A number of devices that is enough, if gpus is not known.
      replicas: The model servers needed.
      cost_per_hour: The fleet's cost per hour, in the currency of the price that was given.
      cost_per_hour_low: *low
      cost_per_hour_high: *high
      cost_per_million_tokens: The fleet's cost per million output tokens of the demand.
      energy_kwh_per_day: The energy that the fleet's devices use in a day.
      energy_kwh_per_day_low: *low
      energy_kwh_per_day_high: *high
      headroom_pct: How far all traffic may grow before another device is needed.
      headroom_pct_low: *low
      headroom_pct_high: *high
      headroom_is_lower_bound: Whether no limit was reached in the measurements.
      tau_minutes: The mean time between episodes of overload, where the source states it.
      reason: The verdict in words.
      caveats: What else to know before relying on it.
      gap_runs: The runs that would measure what is missing.
      run_ids: The runs that it is based on. Each joins to runs.
      credit: The authors of the imported results. Show this credit with them.
      groups: A list with the load and predicted latencies of each group of models.
      gpus_likely: >-
        The devices needed at the mean capacity. With that many, about half of all deployments miss
        the SLO.
      confidence_pct: The confidence that a new deployment on gpus devices meets the SLO.
      margin_pct: >-
        The safety margin that is used if a single round allows no confidence: how much longer the
        servers may take than was measured.
      label: >-
        verified once each of its mixes has run at the planned load and met every SLO, and predicted
        until then. NULL without a layout.
      error_pct: The largest error of the models on which the count rests. The count allows for it.
      optimality_gap_pct: >-
        The most by which a packed fleet's cost can exceed the least possible. NULL for a way of
        equal tenants.

  fleet_layouts:
    grain: >-
      One row per replica of a service on a card, in each row of fleet_sizes that has a layout. A
      spare card has no row. Key: simulation_id, case_number, card_number, position.
    from: >-
      (SELECT simulation_id, case_number, 'simulated'::text AS origin, device_kind,
              figures ->> 'label' AS label, card_number, position, i.*
       FROM store.simulation_cases,
            json_array_elements(CASE json_typeof(figures -> 'layout')
                WHEN 'array' THEN figures -> 'layout' END) WITH ORDINALITY c (card, card_number),
            json_array_elements(card) WITH ORDINALITY e (instance, position),
            json_to_record(instance) i (
                service text, copy integer, model text, mode text, device text, share float8,
                mig_profile text, batch integer, processes integer, load float8, safe_load float8)
       WHERE kind = 'size') t
    columns:
      (case): *case
      label: Whether the fleet is predicted or verified.
      card_number: Which card of the fleet it is, from 1.
      position: Which of that card's replicas it is, from 1.
      service: The service's name.
      copy: Which of the service's count of copies it serves, from 1.
      model: The service's model.
      mode: The card's sharing mode.
      device: The kind of card.
      share: Its part of the card.
      mig_profile: Its MIG profile, under MIG.
      batch: Its batch size, if the plan was made from a table of profiles.
      processes: Its MPS processes, if the plan was made from a table of profiles.
      load: The requests per second, or in flight, that the plan sends to it.
      safe_load: The most that it can be relied on to take within the SLO.

  stranded_clusters:
    grain: "One row per simulation of a user's own cluster, as it stood. Key: simulation_id."
    from: >-
      (SELECT simulation_id, 'simulated'::text AS origin, stranded AS answer, s.*
       FROM store.simulations,
            json_to_record(stranded -> 'summary') s (
                source text, gpu_nodes integer, gpu_pods integer, pending_pods integer,
                gpus integer, allocated_gpus float8, idle_gpus float8, unknown_gpus float8,
                stranded_gpus float8, unusable_gpus float8, stranded_pct float8)
       WHERE stranded IS NOT NULL) t
    columns:
      simulation_id: *simulation_id
      origin: *origin
      source: The file or site that was read.
      gpu_nodes: The nodes whose GPUs were counted.
      gpu_pods: The number of pods in the mix against which idle capacity is judged.
      pending_pods: The pods that were waiting for GPUs.
      (amounts): *amounts
      stranded_pct: stranded_gpus, in percent of gpus.
      answer: >-
        The whole result, with the GPU models, the pending pods and the notes on what was assumed.

  stranded_causes:
    grain: "One row per cause, in each row of stranded_clusters. Key: simulation_id, cause."
    from: >-
      (SELECT simulation_id, 'simulated'::text AS origin, c.*
       FROM store.simulations,
            json_to_recordset(stranded -> 'causes') c (
                cause text, meaning text, stranded_gpus float8, pct_of_idle float8)) t
    columns:
      simulation_id: *simulation_id
      origin: *origin
      cause: Why the capacity is stranded. Only the first cause that applies is counted.
      meaning: The cause in words.
      stranded_gpus: The GPUs that this cause strands.
      pct_of_idle: stranded_gpus, in percent of the idle GPUs.

  stranded_nodes:
    grain: "One row per GPU node, in each row of stranded_clusters. Key: simulation_id, node."
    from: >-
      (SELECT simulation_id, 'simulated'::text AS origin, n.*
       FROM store.simulations,
            json_to_recordset(stranded -> 'nodes') n (
                node text, model text, mode text, state text, main_cause text, gpus integer,
                allocated_gpus float8, idle_gpus float8, unknown_gpus float8,
                stranded_gpus float8, unusable_gpus float8)) t
    columns:
      simulation_id: *simulation_id
      origin: *origin
      node: The node's name.
      model: The model of its GPUs.
      mode: How it offers its GPUs to pods.
      state: Whether it takes pods.
      main_cause: The cause that strands the most GPUs on this node.
      (amounts): *amounts
