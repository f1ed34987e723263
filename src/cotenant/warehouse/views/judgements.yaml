# The audit, comparisons and recommendations that cotenant.study.verdict derives whenever a run or a
# study ends.
views:
  audit:
    grain: "One row per flag of a point, and in it of each service. Key: point_id, flag, service."
    from: >-
      store.audit t JOIN store.points p USING (point_id) JOIN store.runs r USING (run_id)
      WHERE NOT p.superseded
    computed:
      run_id: p.run_id
      study_id: r.study_id
      arm: r.arm
      mode: r.mode
      origin: r.origin
      device_kind: r.device_kind
      round: r.round
      load: p.load
      service: NULLIF(t.service, '')
    columns:
      point_id: The point. Joins to points.
      flag: What is wrong with the point, by its name in the manual.
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      arm: The run's arm.
      (labels): *labels
      round: The run's round.
      load: &load >-
        Requests in flight on the device, requests per second in an open loop, or the factor on the
        stated loads of services.
      reason: The flag in words.
      bars: The metrics that the flag excludes from ranking; empty if it is only a warning.
      service: &of_service The service that the row is about; NULL in a run that lists no services.

  estimates:
    grain: >-
      One row per metric of an arm at one load, over its rounds. A service's rates are those of one
      copy. Key: study_id, scenario, arm, load, figure, service.
    from: store.estimates t
    computed: &named_service
      service: NULLIF(t.service, '')
    columns:
      (arm): &arm
        study_id: The study. Joins to studies.
        scenario: >-
          The work, site or goal that the arm was given, where a study varies that (execution=eager, say);
          otherwise all.
        arm: The arm.
        <<: *labels
        tenants: Model servers on the device.
      load: *load
      figure: &figure The metric, as the name of a column of points, which also gives the unit.
      value: The mean over rounds. A percentile is taken from the pooled requests of all rounds.
      low: Lower end of its 95% interval over deployments; NULL with one round.
      high: Upper end of its 95% interval.
      rounds: The number of deployments that it is based on.
      barred_by: The flags that exclude it from ranking. If there is one, do not rely on the value.
      service: *of_service

  comparisons:
    grain: >-
      One row per metric of an arm at one load, against a baseline on one basis. Key: study_id,
      scenario, arm, baseline, basis, load, figure, service.
    from: store.comparisons t
    computed: *named_service
    columns:
      (arm): *arm
      baseline: The arm to which it is compared.
      basis: "What is equal on both sides: the load per_device, or the load per_tenant."
      load: *load
      baseline_load: The baseline's load on its device.
      figure: *figure
      value: The arm's value, as in estimates, over the rounds that are compared.
      baseline_value: The baseline's value, over the same rounds.
      ratio: >-
        The arm's value divided by the baseline's, for the whole device or for one copy of a service:
        the geometric mean of each round's ratio. 1 means equal.
        NULL for energy that was measured by different methods.
      ratio_low: Lower end of its 95% interval, for this comparison alone; NULL with one round.
      ratio_high: Upper end of the ratio's 95% interval.
      rounds: The rounds in which both were deployed and measured.
      verdict: >-
        better, worse, equivalent (within margin_pct) or too_close_to_call, Holm-adjusted over the
        study. Or no_interval, or not_ranked, whose ratio must not be relied on.
      note: Why it has no interval or is not ranked, and how many rounds are excluded.
      p_adjusted: The Holm-adjusted p-value for the hypothesis of no difference.
      margin_pct: The study's margin of equivalence.
      flags: Every audit flag of the points on either side.
      setup_differences: Everything else in which the arm and the baseline are known to differ.
      service: *of_service

  standings:
    grain: >-
      The recommendation as data: one row per arm, by the study's SLO, price and need for isolation.
      Key: study_id, scenario, arm.
    from: store.standings t
    columns:
      (arm): *arm
      standing: >-
        recommended, too_close_to_call or behind. An order that is not confirmed is given as leads,
        trails or at_least, and an unconfirmed arm without any rival left is only_candidate. An arm
        that is no candidate is ruled_out or untested (both for isolation), misses_slo or
        not_ranked. One that runs a service alone is a baseline.
      reason: The standing in words.
      caveats: Every caveat that applies to it, as sentences. Read them before relying on the row.
      load: >-
        The load at which it has the highest throughput within the SLO; the median over rounds. For
        services, the highest load factor at which all met their SLOs, in its worst round.
      figure: The kind of throughput, as the name of a column of points.
      throughput: >-
        That throughput at that load; the mean over rounds. NULL if any round missed the SLO, and for
        services, whose throughputs are in service_results.
      throughput_low: Lower end of its 95% interval; NULL with one round.
      throughput_high: Upper end of the throughput's 95% interval.
      rounds: The number of deployments that met the SLO.
      goodput_tokens_per_s: As in points, at that load.
      fairness: As in points, at that load.
      joules_per_token: As in points, at that load.
      cost_per_million_tokens: >-
        The cost of a million output tokens, from the study's price_per_hour and throughput. NULL
        unless that throughput counts tokens.
      isolation: &isolation >-
        What its own fault trials show: isolated (from crashes and slowdowns, or it has no
        neighbour), survives_crashes, exposed or untested.
      isolation_reason: The reason for isolation, in words.
      headline: Its scenario's verdict, as in recommendations.
      caveat_codes: The code of each of its caveats.

  recommendations:
    grain: >-
      The verdict in the words of the terminal and the page: one row per scenario of a study or lone
      run. Key: subject_id, scenario.
    from: store.recommendations t LEFT JOIN store.studies s ON s.study_id = t.subject_id
    computed: &subject
      study_id: s.study_id
    columns:
      subject_id: &subject_id The study, or the lone run.
      study_id: &own_study The study; NULL for a lone run. Joins to studies.
      scenario: As in standings.
      answer: use, leads, only_candidate, too_close_to_call, none_meets or cannot_tell.
      arms: The arms that the answer names.
      headline: The answer in words. It begins by saying so if the study has not succeeded.
      sentences: The reasons for the answer.
      models: Every model that the study's tenants serve.
      caveats: The caveats of the scenario and of the whole study, as sentences.
      caveat_codes: The code of each caveat.

  caveats:
    grain: "One row per caveat of a study or lone run. Key: subject_id, position."
    from: store.caveats t LEFT JOIN store.studies s ON s.study_id = t.subject_id
    computed: *subject
    columns:
      subject_id: *subject_id
      study_id: *own_study
      position: Its place in the list, from 1.
      code: Its kind, by its name in the manual. For an exclusion, it is the audit's flag.
      text: The caveat in words, as every output shows it.
      scenario: The scenario that it applies to; NULL if it applies to all.
      arms: The arms that it applies to; empty if it applies to all.

  frontier:
    grain: >-
      One row per arm and load whose throughput and latency can be ranked. Key: study_id, scenario,
      arm, load.
    from: store.frontier t
    columns:
      (arm): *arm
      load: *load
      throughput_figure: The kind of throughput, as the name of a column of points.
      throughput: The value of throughput_figure, as in estimates.
      latency_figure: >-
        ttft_p99_ms, or latency_p99_ms for other kinds than chat. It is the p50 if the p99 of some
        rows cannot be ranked.
      latency_ms: The value of latency_figure, as in estimates.
      isolation: *isolation
      on_frontier: >-
        Whether no other row is at least as good in tenants, latency, throughput and isolation, and
        better in one of them. Measurement noise is ignored.
      dominated_by: A row that is at least as good in all four, and better in one.

  history:
    grain: >-
      One row per rankable metric of a measured run at one load, compared with earlier runs of its
      series. Key: run_id, load, figure, service.
    from: store.history t JOIN store.runs r USING (run_id)
    computed:
      study_id: r.study_id
      measured_at: r.started_at
      site: r.site
      mode: r.mode
      origin: r.origin
      device_kind: r.device_kind
      model: >-
        coalesce(jsonb_path_query_first(r.settings, '$.services[*] ? (@.name == $name).model',
                                        jsonb_build_object('name', t.service)) #>> '{}', r.model)
      service: NULLIF(t.service, '')
      tenants: r.tenants
      caveats: >-
        ARRAY(SELECT c.text FROM store.caveats c
              WHERE c.subject_id = t.subject_id AND (c.arms = '{}' OR r.arm = ANY (c.arms))
                AND (c.scenario IS NULL OR c.scenario IN (
                  SELECT s.scenario FROM store.standings s WHERE (s.study_id, s.arm) = (r.study_id, r.arm)))
              ORDER BY c.position)
    columns:
      run_id: *run_id
      load: *load
      figure: *figure
      study_id: The run's study, whose runs of one series are judged together.
      series: >-
        An id that is the same for all runs of one site, node, mode and workload with the same
        settings.
      measured_at: When the run began.
      site: Where it ran.
      (labels): *labels
      model: >-
        The workload's name, or the service's model. If the tenants serve different ones and are no
        services, their names separated by commas.
      tenants: Model servers on the device.
      value: The run's value, over its trials and GPUs.
      usual_value: The median of the reference runs.
      reference_runs: >-
        The number of reference runs: those of the previous 20 that had not regressed.
      change_pct: The percentage by which its study's runs differ from the reference runs.
      noise_pct: The change that noise alone exceeds one time in twenty.
      verdict: "regressed, improved, steady (no change beyond the noise) or too_little_history."
      setup_changes: The versions that have changed since the last reference run.
      method: >-
        For energy, how it was measured. Only runs with the same method serve as its reference.
      caveats: The caveats of its study or lone run that apply to its arm.
      service: *of_service
