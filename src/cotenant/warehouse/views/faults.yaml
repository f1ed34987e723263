# Fault trials, their effect on each neighbour, and the matrix of modes and faults.
views:
  fault_trials:
    grain: >-
      One row per injection of a fault, and one for each fault and victim that does not apply.
      Key: trial_id.
    from: store.fault_trials t JOIN store.runs r USING (run_id) WHERE NOT t.superseded
    computed:
      study_id: r.study_id
      arm: r.arm
      mode: r.mode
      origin: r.origin
      device_kind: r.device_kind
      injected_at: >-
        {{ timestamp_sql("t.injected_ns") }}
      watched_until: >-
        {{ timestamp_sql("t.watched_until_ns") }}
    columns:
      trial_id: The trial.
      (case): &case
        run_id: *run_id
        study_id: The run's study. Joins to studies.
        arm: The run's arm. One mode may be several arms of a study.
        <<: *labels
        fault: What the offender, the tenant that causes the fault, did.
        victim: "What its neighbours were: server (the model's, under load) or loop (self-checking)."
      attempt: *attempt
      trial: The repeat, from 1.
      verdict: >-
        The result for the worst-hit victim: isolated, slowed, disturbed or fatal; or survived, if
        an imported trial does not say whether it was slowed. node_fault, inconclusive and
        not_applicable say nothing about the mode.
      reason: Why the trial says nothing about the mode.
      fired: Whether there is proof that the fault happened.
      proof: What happened to the offender.
      device: The offender's device.
      injected_at: When the offender was told to act, by the node's clock.
      watched_until: When the observation ended. An offender that hogs a resource was stopped then.
      no_canary: Why there was no canary (a neighbour on another device); NULL if there was one.
      offender_service: The service whose place and share the offender took.

  fault_neighbours:
    grain: "One row per neighbour of the offender in a trial. Key: trial_id, neighbour."
    from: store.fault_neighbours t JOIN results.fault_trials f USING (trial_id)
    computed:
      run_id: f.run_id
      mode: f.mode
      origin: f.origin
      device_kind: f.device_kind
    columns:
      trial_id: The trial. Joins to fault_trials.
      neighbour: The tenant's name, or canary.
      run_id: *run_id
      (labels): *labels
      role: victim (on the offender's device) or canary (on another).
      device: Its device.
      effect: "unharmed, slowed, disturbed (a failed request or a wrong output) or died."
      survived: Whether it completed a request that was sent after the observation had ended.
      error: Its first error, in words.
      error_code: Its first CUDA error (of a loop) or HTTP status (of a server).
      exit_code: Its container's exit code, if the container ended.
      requests: Requests, or a loop's steps, that it completed after the injection.
      failed_requests: >-
        Its requests that failed. After each failure, the next request is sent 0.1 s later.
      wrong_outputs: >-
        Its completed requests whose output was wrong. NULL for a server whose output varied even
        before the fault.
      longest_stall_ms: >-
        The longest time without a token or a step's result during the observation; NULL if it died.
      baseline_stall_ms: The longest such time before the fault was injected.
      slowdown: >-
        How many times longer its work took during the observation than before: 2 is half as fast.
        It is a lower bound if almost no work was done, and NULL if it died.
      recovery_s: >-
        For a survivor, the time from the injection to its first good completion after its last bad
        one, or 0 if none was bad. For a neighbour that died, how long its replacement took to
        complete a request.
      xids: The XID errors of its GPU during the trial; NULL on a CPU, or if NVML cannot tell.
      service: The service that it is, or whose place a loop took.

  faults:
    grain: >-
      The mode x fault matrix: one row per fault and kind of victim in a run. Counts add up over
      runs. Key: run_id, fault, victim.
    from: >-
      (SELECT f.run_id, f.study_id, f.arm, f.mode, f.origin, f.device_kind, f.fault, f.victim,
         (array_agg(f.verdict ORDER BY {{ fault_verdict_rank_sql("f.verdict") }}))[1] AS verdict,
         count(*) FILTER (WHERE f.verdict <> 'not_applicable') AS trials,
         count(*) FILTER (WHERE c.counts) AS conclusive_trials,
         count(*) FILTER (WHERE c.counts AND f.verdict <> 'fatal') AS survived_trials,
         count(*) FILTER (WHERE f.verdict = 'isolated') AS isolated_trials,
         count(*) FILTER (WHERE f.verdict = 'node_fault') AS node_fault_trials,
         sum(n.failed_requests)::bigint AS failed_requests,
         sum(n.wrong_outputs)::bigint AS wrong_outputs,
         max(n.longest_stall_ms) AS longest_stall_ms,
         percentile_cont(0.5) WITHIN GROUP (ORDER BY n.slowdown) AS median_slowdown,
         max(n.slowdown) AS worst_slowdown,
         max(n.recovery_s) AS longest_recovery_s,
         string_agg(DISTINCT f.reason, '; ') AS reason
       FROM results.fault_trials f,
         LATERAL (SELECT f.verdict IN ('isolated', 'survived', 'slowed', 'disturbed', 'fatal')) c (counts),
         LATERAL (
           SELECT sum(failed_requests) AS failed_requests, sum(wrong_outputs) AS wrong_outputs,
                  max(longest_stall_ms) AS longest_stall_ms, max(slowdown) AS slowdown,
                  max(recovery_s) AS recovery_s
           FROM store.fault_neighbours
           WHERE trial_id = f.trial_id AND role = 'victim' AND c.counts) n
       GROUP BY 1, 2, 3, 4, 5, 6, 7, 8) t
    columns:
      (case): *case
      verdict: >-
        The verdict of the worst conclusive trial: fatal, disturbed, slowed, survived or isolated.
        Without a conclusive trial, it is node_fault, inconclusive or not_applicable.
      trials: How often it was tried.
      conclusive_trials: >-
        Trials in which the mode was proven, the fault fired and no canary was harmed. The counts of
        requests, the stalls, slowdowns and recovery times come from these alone.
      survived_trials: Conclusive trials that every victim survived.
      isolated_trials: Conclusive trials that left every victim unharmed.
      node_fault_trials: Trials in which a canary was harmed too. They are not conclusive.
      failed_requests: The failed requests of all victims together.
      wrong_outputs: The wrong outputs of all victims together, where outputs could be checked.
      longest_stall_ms: The longest stall of any surviving victim.
      median_slowdown: The median over trials of the worst slowdown among the surviving victims.
      worst_slowdown: The highest slowdown of any surviving victim.
      longest_recovery_s: The longest recovery time of any victim.
      reason: Why trials are not conclusive, or why the fault does not apply.

  service_faults:
    grain: >-
      What each fault did to each service: one row per service that was a victim in a conclusive
      trial. Key: run_id, fault, victim, service.
    from: >-
      (SELECT f.run_id, f.study_id, f.arm, f.mode, f.origin, f.device_kind, f.fault, f.victim,
         n.service, string_agg(DISTINCT f.offender_service, ', ') AS offender_service,
         (array_agg(e.verdict ORDER BY {{ fault_verdict_rank_sql("e.verdict") }}))[1] AS verdict,
         count(DISTINCT f.trial_id) AS trials, max(n.slowdown) AS slowdown,
         sum(n.failed_requests)::bigint AS failed_requests, max(n.recovery_s) AS longest_recovery_s
       FROM results.fault_trials f JOIN store.fault_neighbours n USING (trial_id)
         JOIN (VALUES ('unharmed', 'isolated'), ('slowed', 'slowed'), ('disturbed', 'disturbed'),
                      ('died', 'fatal')) e (effect, verdict) USING (effect)
       WHERE n.role = 'victim' AND n.service IS NOT NULL
         AND f.verdict IN ('isolated', 'slowed', 'disturbed', 'fatal')
       GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9) t
    columns:
      (case): *case
      service: The service that was the victim.
      offender_service: The services whose place the offender took in these trials.
      verdict: "The worst effect on any of its tenants: fatal, disturbed, slowed or isolated."
      trials: The conclusive trials in which it was a victim.
      slowdown: The highest slowdown of any of its tenants that survived.
      failed_requests: Its failed requests in those trials.
      longest_recovery_s: The longest recovery time of any of its tenants.
