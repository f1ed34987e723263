# The audit, comparisons and recommendations that cotenant.study.verdict derives whenever a run or a
# study ends.
views:
  audit:
    grain: "One row per flag of a point. Key: point_id, flag."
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
    columns:
      point_id: The point. Joins to points.
      flag: What is amiss, by its name in the manual.
      run_id: *run_id
      study_id: The run's study. Joins to studies.
      arm: The run's arm.
      (labels): *labels
      round: The run's round.
      load: &load Requests in flight on the device, or in an open loop requests per second.
      reason: The flag in words.
      bars: The figures that it keeps from being ranked; empty if it is only shown.

  estimates:
    grain: >-
      One row per figure of an arm at one load, over its rounds. Key: study_id, scenario, arm, load,
      figure.
    from: store.estimates t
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
      figure: &figure The column of points that is meant, which also gives the unit.
      value: The mean over rounds; for a percentile, that of all their requests pooled.
      low: Lower end of its 95% interval over deployments; NULL with one round.
      high: Upper end of that.
      rounds: The deployments that it rests on.
      barred_by: The flags that keep it from being ranked. If there is one, do not rely on it.

  comparisons:
    grain: >-
      One row per figure of an arm at one load, against a baseline on one basis. Key: study_id,
      scenario, arm, baseline, basis, load, figure.
    from: store.comparisons t
    columns:
      (arm): *arm
      baseline: The arm to which it is compared.
      basis: "What is equal on both sides: the load per_device, or the load per_tenant."
      load: *load
      baseline_load: The baseline's load on its device.
      figure: *figure
      value: The arm's figure, as in estimates, over the rounds that are compared.
      baseline_value: The baseline's.
      ratio: >-
        Arm over baseline, for the whole device: the geometric mean of each round's own ratio. 1 is
        equal. NULL for energy that was measured by different methods.
      ratio_low: Lower end of its 95% interval, for this comparison alone; NULL with one round.
      ratio_high: Upper end of that.
      rounds: The rounds in which both were deployed and measured.
      verdict: >-
        better, worse, equivalent (within margin_pct) or too_close_to_call, Holm-adjusted over the
        study. Or no_interval, or not_ranked, whose ratio must not be relied on.
      note: Why it has no interval or is not ranked, and how many rounds are excluded.
      p_adjusted: The Holm-adjusted p-value of there being no difference.
      margin_pct: The study's margin of equivalence.
      flags: Every audit flag of the points on either side.
      setup_differences: All else in which the two sides are known to differ.

  standings:
    grain: >-
      The recommendation as data: one row per arm, by the study's SLO, price and need for isolation.
      Key: study_id, scenario, arm.
    from: store.standings t
    columns:
      (arm): *arm
      standing: >-
        recommended, too_close_to_call or behind; leads, trails or at_least where that is not
        confirmed; only_candidate where no rival is left and it is not confirmed; or out of the race as ruled_out, untested (both for isolation), misses_slo or not_ranked.
      reason: The standing in words.
      caveats: Every caveat that applies to it, as sentences. Read them before relying on the row.
      load: The load at which it delivers most within the SLO; the median over rounds.
      figure: The kind of throughput.
      throughput: Its tokens per second at that load; the mean over rounds. NULL if any round missed the SLO.
      throughput_low: Lower end of its 95% interval; NULL with one round.
      throughput_high: Upper end of that.
      rounds: The deployments that met the SLO.
      goodput_tokens_per_s: As in points, at that load.
      fairness: As in points, at that load.
      joules_per_token: As in points, at that load.
      cost_per_million_tokens: The study's price_per_hour over that throughput.
      isolation: &isolation >-
        What its own fault trials show: isolated (from crashes and slowdowns, or it has no
        neighbour), survives_crashes, exposed or untested.
      isolation_reason: That in words.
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
      sentences: What the answer rests on.
      models: Every model that the study's tenants serve.
      caveats: The caveats of the scenario and of the whole study, as sentences.
      caveat_codes: The code of each.

  caveats:
    grain: "One row per caveat of a study or lone run. Key: subject_id, position."
    from: store.caveats t LEFT JOIN store.studies s ON s.study_id = t.subject_id
    computed: *subject
    columns:
      subject_id: *subject_id
      study_id: *own_study
      position: Its place in the list, from 1.
      code: Its kind, by its name in the manual. An exclusion's is the audit's flag.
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
      throughput_figure: The kind of throughput.
      throughput: Tokens per second, as in estimates.
      latency_figure: ttft_p99_ms, or ttft_p50_ms if some rows' tails cannot be ranked.
      latency_ms: That latency, as in estimates.
      isolation: *isolation
      on_frontier: >-
        Whether no other row is as good in tenants, latency, throughput and isolation, and better in
        one. Noise is not allowed for.
      dominated_by: A row that is.

  history:
    grain: >-
      One row per figure of a measured run at one load, if it can be ranked, set against earlier
      runs of its series. Key: run_id, load, figure.
    from: store.history t JOIN store.runs r USING (run_id)
    computed:
      study_id: r.study_id
      measured_at: r.started_at
      site: r.site
      mode: r.mode
      origin: r.origin
      device_kind: r.device_kind
      model: r.model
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
      series: The same for all runs of one site, node, mode and workload with the same settings.
      measured_at: When the run began.
      site: Where it ran.
      (labels): *labels
      model: The workload's name; several, separated by commas, if its tenants' differ.
      tenants: Model servers on the device.
      value: The run's figure, over its trials and GPUs.
      usual_value: The median of the reference runs.
      reference_runs: How many of the 20 runs before it had not regressed.
      change_pct: How far its study's runs lie from those.
      noise_pct: The change that noise alone exceeds one time in twenty.
      verdict: "regressed, improved, steady (no change beyond the noise) or too_little_history."
      setup_changes: The versions that have changed since the last reference run.
      method: For energy, how it was measured. Only runs with the same method are its reference.
      caveats: Those of its study or lone run that apply to its arm.
