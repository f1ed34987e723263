# Probes, with their pods, logs and parsed values.
views:
  probes:
    grain: >-
      One row per probe in an attempt of a node_probe job, or beside an attempt of a benchmark run.
      Key: probe_id.
    # A crash leaves a probe's status at running. So a probe counts as failed once its attempt has
    # ended, whatever ended the attempt.
    from: >-
      store.probes t LEFT JOIN store.node_jobs j USING (job_id)
      LEFT JOIN store.runs r USING (run_id),
      LATERAL (
        SELECT t.status = 'running' AND (t.attempt <> coalesce(j.attempt, r.attempt)
          OR coalesce(r.status <> 'running', j.released_at IS NOT NULL)) AS abandoned) a,
      LATERAL (
        SELECT count(*) AS pods, bool_or(coalesce(cut, nullif(a.abandoned, false))) AS cut,
               array_agg(DISTINCT node) FILTER (WHERE node IS NOT NULL) AS nodes
        FROM store.probe_pods WHERE probe_id = t.probe_id) p
    computed:
      origin: "'measured'::text"
      status: CASE WHEN a.abandoned THEN 'failed' ELSE t.status END
      failure: CASE WHEN a.abandoned THEN 'its run ended before it was closed' ELSE t.failure END
      nodes: p.nodes
      pods: p.pods
      cut: p.cut
      duration_s: extract(epoch FROM t.ended_at - t.started_at)::double precision
    columns:
      probe_id: This execution of the probe.
      (probe): &probe
        probe: The probe's name, as `cotenant probes` lists it.
        job_id: The node_probe job; NULL beside a benchmark. Joins to node_jobs.
        run_id: The benchmark run that it ran beside; else NULL. Joins to runs.
        attempt: The attempt of that job or run, from 1.
        site: Where it ran.
        origin: Always measured.
        device_kind: The site's kind of device, gpu or cpu, whatever the probe looks at.
      shape: "alone, beside (a benchmark's tenants) or launcher (with workers)."
      nodes: The nodes that its pods ran on; NULL if none was scheduled.
      pods: How many pods were started.
      status: "running, succeeded or failed. A failed probe keeps its finished sections."
      failure: Why it failed.
      cut: Whether a part of any pod's log is missing; NULL while none has ended.
      options: Its options, with the defaults.
      addons: The add-ons that were attached to it.
      storage: For a probe that tests a folder, the storage behind that folder.
      started_at: When its first pod was about to be made, by the warehouse's clock.
      ended_at: When it was closed; NULL if a crash has left it open.
      duration_s: The time from started_at to ended_at, which includes starting the pods.
      template: The probe's file, as it was read.
      manifests: Its pods as they were rendered, without the values of the site's env.
      manifests_sha256: The SHA-256 of manifests as JSON, with sorted keys and no spaces.

  probe_pods:
    grain: "One row per pod of a probe. Key: probe_id, pod."
    from: store.probe_pods t JOIN results.probes p USING (probe_id)
    computed:
      <<: &of_the_probe
        probe: p.probe
        job_id: p.job_id
        run_id: p.run_id
        attempt: p.attempt
        site: p.site
        origin: p.origin
        device_kind: p.device_kind
      cut: coalesce(t.cut, nullif(p.status <> 'running', false))
      flags: coalesce(t.flags, jsonb_strip_nulls(jsonb_build_object('cut', p.failure)))
    columns:
      (pod): &pod
        probe_id: Joins to probes.
        pod: Its role and its number, such as main-1 or worker-2.
        role: "main, launcher or worker."
        node: The node that it really ran on; NULL if it was never scheduled.
      (probe): *probe
      image: Its image, by digest where the node tells that.
      started_at: When its collection began, by its node's clock.
      ended_at: When its collection ended; NULL if its log stops before that.
      exit_code: The tool's exit code; NULL if it is not known.
      cut: Whether a part of its log is missing; NULL while it runs.
      flags: >-
        Warnings about its values, each with the reason: cut, time_limit, no_values, and those that
        the probe defines.

  probe_sections:
    grain: "One row per finished section of a pod's log. Key: probe_id, pod, section."
    from: store.probe_sections t JOIN results.probe_pods p USING (probe_id, pod)
    computed: &of_the_pod
      <<: *of_the_probe
      role: p.role
      node: p.node
    columns:
      (pod): *pod
      (section): &section
        section: Its number in the pod's log.
        step: The probe's step that printed it. For an add-on, it is before or after.
      (probe): *probe
      labels: Which repeat of the step it is, such as a block size or a worker.
      started_at: When the step began, by its node's clock.
      ended_at: When it ended.
      exit_code: The step's exit code; NULL if it was stopped.
      content: What it printed; its standard output, then its standard error.

  probe_values:
    grain: >-
      One row per value in a section. Key: probe_id, pod, section, position.
    from: >-
      store.probe_values t JOIN store.probe_sections s USING (probe_id, pod, section)
      JOIN results.probe_pods p USING (probe_id, pod)
    computed:
      <<: *of_the_pod
      step: s.step
      taken_at: s.ended_at
      cut: p.cut
    columns:
      (pod): *pod
      (section): *section
      position: Its place in the section, from 1.
      metric: What was measured.
      value: The measured value. A value that the tool did not report has no row.
      unit: The value's unit.
      labels: What the value refers to, such as a disk, a process or a message size.
      taken_at: When its section ended, by its node's clock.
      cut: Whether a part of its pod's log is missing.
      (probe): *probe

  probe_logs:
    grain: "One row per pod that has printed anything. Key: probe_id, pod."
    from: >-
      (SELECT probe_id, pod, string_agg(content, '' ORDER BY first_line) AS content
       FROM store.probe_log_parts GROUP BY 1, 2) t
      JOIN results.probe_pods p USING (probe_id, pod)
    computed:
      <<: *of_the_pod
      cut: p.cut
    columns:
      (pod): *pod
      (probe): *probe
      cut: Whether a part of it is missing.
      content: The raw log. Bytes that are not UTF-8 text are replaced.
