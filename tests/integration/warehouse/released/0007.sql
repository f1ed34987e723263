-- A dump of a warehouse at migration 0007, with its views, made-up runs, a search, an open loop and an import.
CREATE SCHEMA results;
CREATE SCHEMA store;
CREATE TABLE store.artifacts (
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    name text NOT NULL,
    kind text NOT NULL,
    uri text NOT NULL,
    size_bytes bigint NOT NULL,
    sha256 text NOT NULL,
    stored_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE VIEW results.artifacts AS
 SELECT run_id,
    attempt,
    name,
    kind,
    uri,
    size_bytes,
    sha256,
    stored_at
   FROM store.artifacts t;
CREATE TABLE store.attempts (
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    verified boolean DEFAULT false NOT NULL,
    versions jsonb NOT NULL,
    fingerprints jsonb NOT NULL,
    failure text,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    ended_at timestamp with time zone,
    load_node text,
    clock_offset_ms double precision,
    clock_uncertainty_ms double precision
);
CREATE VIEW results.attempts AS
 SELECT run_id,
    attempt,
    verified,
    failure,
    started_at,
    ended_at
   FROM store.attempts t;
CREATE TABLE store.audit (
    point_id uuid NOT NULL,
    flag text NOT NULL,
    subject_id uuid NOT NULL,
    reason text,
    bars text[]
);
CREATE TABLE store.points (
    point_id uuid NOT NULL,
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    device text NOT NULL,
    trial integer NOT NULL,
    concurrency integer,
    superseded boolean DEFAULT false NOT NULL,
    digest text NOT NULL,
    flags jsonb NOT NULL,
    window_start_ns bigint,
    window_end_ns bigint,
    start_spread_ms double precision,
    edge_error_pct double precision,
    requests integer,
    failed_requests integer,
    input_tokens bigint,
    output_tokens bigint,
    cached_tokens bigint,
    window_tokens double precision,
    tokens_per_s double precision,
    tokens_per_s_summed double precision,
    tokens_per_s_span double precision,
    ttft_p50_ms double precision,
    ttft_p99_ms double precision,
    itl_p50_ms double precision,
    itl_p99_ms double precision,
    latency_p50_ms double precision,
    latency_p99_ms double precision,
    gpu_uuid text,
    energy_method text,
    energy_j double precision,
    energy_coverage_pct double precision,
    power_mean_w double precision,
    joules_per_token double precision,
    goodput_tokens_per_s double precision,
    slo_attainment_pct double precision,
    load double precision NOT NULL,
    fairness double precision,
    overlap_pct double precision,
    generator_busy_pct double precision,
    send_lag_p99_ms double precision,
    slo_met boolean,
    arrival text DEFAULT 'closed'::text NOT NULL,
    stated_trials integer,
    stated_cache_hit_pct double precision,
    stated_worst_ttft_p99_ms double precision,
    stated_worst_itl_p99_ms double precision
);
CREATE TABLE store.runs (
    run_id uuid NOT NULL,
    study_id uuid,
    round integer,
    arm text NOT NULL,
    dag_id text,
    dag_run_id text,
    attempt integer NOT NULL,
    mode text NOT NULL,
    origin text NOT NULL,
    device_kind text NOT NULL,
    site text,
    node text,
    device text,
    model text,
    model_revision text,
    engine text,
    prefix_caching boolean,
    load_shares_device boolean,
    tenants integer,
    usable_cores double precision,
    planned_points integer NOT NULL,
    settings jsonb NOT NULL,
    status text NOT NULL,
    failure text,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    ended_at timestamp with time zone,
    gpus integer,
    execution text,
    deviations text[],
    planned_fault_trials integer DEFAULT 0 NOT NULL,
    CONSTRAINT runs_status CHECK ((status = ANY (ARRAY['running'::text, 'succeeded'::text, 'failed'::text])))
);
CREATE VIEW results.audit AS
 SELECT t.point_id,
    t.flag,
    p.run_id,
    r.study_id,
    r.arm,
    r.mode,
    r.origin,
    r.device_kind,
    r.round,
    p.load,
    t.reason,
    t.bars
   FROM ((store.audit t
     JOIN store.points p USING (point_id))
     JOIN store.runs r USING (run_id))
  WHERE (NOT p.superseded);
CREATE TABLE store.tenant_points (
    point_id uuid NOT NULL,
    tenant text NOT NULL,
    share double precision,
    concurrency integer,
    granted_cores integer[],
    cpu_limit_cores double precision,
    memory_limit_mib integer,
    threads integer,
    requests integer,
    failed_requests integer,
    input_tokens bigint,
    output_tokens bigint,
    cached_tokens bigint,
    window_tokens double precision,
    tokens_per_s double precision,
    tokens_per_s_summed double precision,
    tokens_per_s_span double precision,
    ttft_p50_ms double precision,
    ttft_p99_ms double precision,
    itl_p50_ms double precision,
    itl_p99_ms double precision,
    latency_p50_ms double precision,
    latency_p99_ms double precision,
    compute_share text,
    memory_share text,
    gpu_memory_mib integer,
    compute_limit_pct integer,
    gpu_memory_seen_mib integer,
    sms integer,
    kv_cache_tokens bigint,
    prefix_cache_hit_tokens bigint,
    prefix_cache_query_tokens bigint,
    goodput_tokens_per_s double precision,
    slo_attainment_pct double precision,
    request_rate_per_s double precision,
    model text
);
CREATE VIEW results.capacities AS
 SELECT t.run_id,
    t.study_id,
    t.arm,
    t.round,
    t.mode,
    t.origin,
    t.device_kind,
    t.tenants,
    COALESCE(found.arrival, (t.settings ->> 'arrival'::text)) AS arrival,
    COALESCE(((t.settings ->> 'search'::text) = 'rate'::text), false) AS searched,
    ((t.status = 'succeeded'::text) AND (found.verified IS TRUE) AND (barred.flags = '{}'::text[])) AS rankable,
        CASE
            WHEN ((COALESCE(((t.settings ->> 'slo_ttft_ms'::text))::double precision, (0)::double precision) + COALESCE(((t.settings ->> 'slo_itl_ms'::text))::double precision, (0)::double precision)) = (0)::double precision) THEN 'no_slo'::text
            WHEN ((found.met IS NOT NULL) AND (found.missed IS NOT NULL)) THEN 'bracketed'::text
            WHEN (found.met = found.highest) THEN 'met_at_highest'::text
            WHEN (found.met IS NOT NULL) THEN 'unproven_above'::text
            WHEN (found.missed IS NOT NULL) THEN 'none_met'::text
            ELSE 'unproven'::text
        END AS outcome,
    found.met AS highest_load_met,
    found.missed AS lowest_load_missed,
    found.points,
    there.fewest_requests,
    there.slo_attainment_pct,
    there.tokens_per_s,
    there.goodput_tokens_per_s,
    there.fairness,
    there.joules_per_token,
    (((NULLIF(((t.settings ->> 'price_per_hour'::text))::double precision, (0)::double precision) * ('1000000'::numeric)::double precision) / (3600)::double precision) / NULLIF(there.tokens_per_s, (0)::double precision)) AS cost_per_million_tokens,
    barred.flags AS barred_by
   FROM (((store.runs t
     CROSS JOIN LATERAL ( WITH loads AS (
                 SELECT p.load,
                    count(*) AS points,
                    min(p.arrival) AS arrival,
                    bool_or((NOT p.slo_met)) AS missed,
                    (bool_and(((p.slo_met IS TRUE) AND (NOT (p.flags ? 'short_outputs'::text)))) AND (count(*) >= (COALESCE(((t.settings ->> 'trials'::text))::integer, 1) * COALESCE(t.gpus, 1)))) AS met,
                    bool_and(a.verified) AS verified
                   FROM (store.points p
                     JOIN store.attempts a USING (run_id, attempt))
                  WHERE ((p.run_id = t.run_id) AND (NOT p.superseded))
                  GROUP BY p.load
                ), miss AS (
                 SELECT min(loads.load) AS load
                   FROM loads
                  WHERE loads.missed
                )
         SELECT max(l.load) FILTER (WHERE (l.met AND ((l.load < miss.load) IS NOT FALSE))) AS met,
            min(miss.load) AS missed,
            max(l.load) AS highest,
            min(l.arrival) AS arrival,
            (COALESCE(sum(l.points), (0)::numeric))::integer AS points,
            bool_and(l.verified) AS verified
           FROM loads l,
            miss) found)
     CROSS JOIN LATERAL ( SELECT avg(p.tokens_per_s) AS tokens_per_s,
            avg(p.goodput_tokens_per_s) AS goodput_tokens_per_s,
            min(p.slo_attainment_pct) AS slo_attainment_pct,
            avg(p.fairness) AS fairness,
                CASE
                    WHEN (count(p.joules_per_token) = count(*)) THEN (sum((p.joules_per_token * p.tokens_per_s)) / NULLIF(sum(p.tokens_per_s), (0)::double precision))
                    ELSE NULL::double precision
                END AS joules_per_token,
            min(( SELECT min((o.requests + o.failed_requests)) AS min
                   FROM store.tenant_points o
                  WHERE (o.point_id = p.point_id))) AS fewest_requests
           FROM store.points p
          WHERE ((p.run_id = t.run_id) AND (NOT p.superseded) AND (p.load = found.met))) there)
     CROSS JOIN LATERAL ( SELECT ARRAY( SELECT DISTINCT f.flag
                   FROM (store.audit f
                     JOIN store.points p USING (point_id))
                  WHERE ((p.run_id = t.run_id) AND (NOT p.superseded) AND (p.load = found.met) AND ('tokens_per_s'::text = ANY (f.bars)))
                  ORDER BY f.flag) AS "array") barred(flags))
  WHERE (t.origin = 'measured'::text);
CREATE TABLE store.comparisons (
    study_id uuid NOT NULL,
    scenario text NOT NULL,
    arm text NOT NULL,
    baseline text NOT NULL,
    basis text NOT NULL,
    load double precision NOT NULL,
    figure text NOT NULL,
    mode text,
    origin text,
    device_kind text,
    tenants integer,
    baseline_load double precision,
    value double precision,
    baseline_value double precision,
    ratio double precision,
    ratio_low double precision,
    ratio_high double precision,
    p_adjusted double precision,
    margin_pct double precision,
    rounds integer,
    verdict text,
    note text,
    flags text[],
    setup_differences text[]
);
CREATE VIEW results.comparisons AS
 SELECT mode,
    origin,
    device_kind,
    study_id,
    scenario,
    arm,
    tenants,
    baseline,
    basis,
    load,
    baseline_load,
    figure,
    value,
    baseline_value,
    ratio,
    ratio_low,
    ratio_high,
    rounds,
    verdict,
    note,
    p_adjusted,
    margin_pct,
    flags,
    setup_differences
   FROM store.comparisons t;
CREATE TABLE store.device_samples (
    run_id uuid NOT NULL,
    device text NOT NULL,
    tenant text NOT NULL,
    sampled_at timestamp with time zone NOT NULL,
    attempt integer NOT NULL,
    utilization_pct double precision,
    other_cpu_cores double precision,
    cpu_used_cores double precision,
    memory_used_mib double precision,
    missing jsonb,
    memory_utilization_pct double precision,
    gpu_memory_used_mib double precision,
    sm_utilization_pct double precision,
    power_w double precision,
    energy_j double precision,
    sm_clock_mhz double precision,
    memory_clock_mhz double precision,
    temperature_c double precision,
    clock_event_mask bigint,
    details jsonb
);
CREATE VIEW results.device_samples AS
 SELECT run_id,
    attempt,
    device,
    NULLIF(tenant, ''::text) AS tenant,
    sampled_at,
    utilization_pct,
    other_cpu_cores,
    cpu_used_cores,
    memory_used_mib,
    missing,
    memory_utilization_pct,
    gpu_memory_used_mib,
    sm_utilization_pct,
    power_w,
    energy_j AS energy_counter_j,
    sm_clock_mhz,
    memory_clock_mhz,
    temperature_c,
    clock_event_mask,
        CASE
            WHEN (clock_event_mask IS NOT NULL) THEN ARRAY( SELECT r.reason
               FROM ( VALUES (4,'power_cap'::text), (8,'hardware_slowdown'::text), (32,'software_thermal'::text), (64,'hardware_thermal'::text), (128,'power_brake'::text)) r("bit", reason)
              WHERE ((t.clock_event_mask & (r."bit")::bigint) <> 0))
            ELSE NULL::text[]
        END AS throttle_reasons,
        CASE
            WHEN (details ? 'xids'::text) THEN ARRAY( SELECT (jsonb_array_elements_text((t.details -> 'xids'::text)))::integer AS jsonb_array_elements_text)
            ELSE NULL::integer[]
        END AS xids,
    (details -> 'mig_instances'::text) AS mig_instances,
    (details -> 'processes'::text) AS processes
   FROM store.device_samples t;
CREATE TABLE store.estimates (
    study_id uuid NOT NULL,
    scenario text NOT NULL,
    arm text NOT NULL,
    load double precision NOT NULL,
    figure text NOT NULL,
    mode text,
    origin text,
    device_kind text,
    tenants integer,
    value double precision,
    low double precision,
    high double precision,
    rounds integer,
    barred_by text[]
);
CREATE VIEW results.estimates AS
 SELECT mode,
    origin,
    device_kind,
    study_id,
    scenario,
    arm,
    tenants,
    load,
    figure,
    value,
    low,
    high,
    rounds,
    barred_by
   FROM store.estimates t;
CREATE TABLE store.evidence (
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    stage text NOT NULL,
    tenant text NOT NULL,
    check_name text NOT NULL,
    verdict text NOT NULL,
    expected text NOT NULL,
    observed text NOT NULL,
    raw text NOT NULL,
    observed_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE VIEW results.evidence AS
 SELECT run_id,
    attempt,
    stage,
    tenant,
    check_name,
    verdict,
    expected,
    observed,
    raw,
    observed_at
   FROM store.evidence t;
CREATE TABLE store.fault_trials (
    trial_id uuid NOT NULL,
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    trial integer NOT NULL,
    fault text NOT NULL,
    victim text NOT NULL,
    verdict text NOT NULL,
    superseded boolean DEFAULT false NOT NULL,
    fired boolean,
    reason text,
    proof text,
    device text,
    no_canary text,
    injected_ns bigint,
    watched_until_ns bigint
);
CREATE VIEW results.fault_trials AS
 SELECT t.trial_id,
    r.mode,
    r.origin,
    r.device_kind,
    t.run_id,
    r.study_id,
    r.arm,
    t.fault,
    t.victim,
    t.attempt,
    t.trial,
    t.verdict,
    t.reason,
    t.fired,
    t.proof,
    t.device,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((t.injected_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS injected_at,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((t.watched_until_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS watched_until,
    t.no_canary
   FROM (store.fault_trials t
     JOIN store.runs r USING (run_id))
  WHERE (NOT t.superseded);
CREATE TABLE store.fault_neighbours (
    trial_id uuid NOT NULL,
    neighbour text NOT NULL,
    role text NOT NULL,
    device text,
    effect text,
    survived boolean NOT NULL,
    error text,
    error_code bigint,
    exit_code bigint,
    requests integer,
    failed_requests integer,
    wrong_outputs integer,
    longest_stall_ms double precision,
    baseline_stall_ms double precision,
    slowdown double precision,
    recovery_s double precision,
    xids integer[]
);
CREATE VIEW results.fault_neighbours AS
 SELECT t.trial_id,
    t.neighbour,
    f.run_id,
    f.mode,
    f.origin,
    f.device_kind,
    t.role,
    t.device,
    t.effect,
    t.survived,
    t.error,
    t.error_code,
    t.exit_code,
    t.requests,
    t.failed_requests,
    t.wrong_outputs,
    t.longest_stall_ms,
    t.baseline_stall_ms,
    t.slowdown,
    t.recovery_s,
    t.xids
   FROM (store.fault_neighbours t
     JOIN results.fault_trials f USING (trial_id));
CREATE VIEW results.faults AS
 SELECT mode,
    origin,
    device_kind,
    run_id,
    study_id,
    arm,
    fault,
    victim,
    verdict,
    trials,
    conclusive_trials,
    survived_trials,
    isolated_trials,
    node_fault_trials,
    failed_requests,
    wrong_outputs,
    longest_stall_ms,
    median_slowdown,
    worst_slowdown,
    longest_recovery_s,
    reason
   FROM ( SELECT f.run_id,
            f.study_id,
            f.arm,
            f.mode,
            f.origin,
            f.device_kind,
            f.fault,
            f.victim,
            (array_agg(f.verdict ORDER BY (array_position(ARRAY['fatal'::text, 'disturbed'::text, 'slowed'::text, 'survived'::text, 'isolated'::text, 'node_fault'::text, 'inconclusive'::text], f.verdict))))[1] AS verdict,
            count(*) FILTER (WHERE (f.verdict <> 'not_applicable'::text)) AS trials,
            count(*) FILTER (WHERE c.counts) AS conclusive_trials,
            count(*) FILTER (WHERE (c.counts AND (f.verdict <> 'fatal'::text))) AS survived_trials,
            count(*) FILTER (WHERE (f.verdict = 'isolated'::text)) AS isolated_trials,
            count(*) FILTER (WHERE (f.verdict = 'node_fault'::text)) AS node_fault_trials,
            (sum(n.failed_requests))::bigint AS failed_requests,
            (sum(n.wrong_outputs))::bigint AS wrong_outputs,
            max(n.longest_stall_ms) AS longest_stall_ms,
            percentile_cont((0.5)::double precision) WITHIN GROUP (ORDER BY n.slowdown) AS median_slowdown,
            max(n.slowdown) AS worst_slowdown,
            max(n.recovery_s) AS longest_recovery_s,
            string_agg(DISTINCT f.reason, '; '::text) AS reason
           FROM results.fault_trials f,
            LATERAL ( SELECT (f.verdict = ANY (ARRAY['isolated'::text, 'survived'::text, 'slowed'::text, 'disturbed'::text, 'fatal'::text])) AS "?column?") c(counts),
            LATERAL ( SELECT sum(fault_neighbours.failed_requests) AS failed_requests,
                    sum(fault_neighbours.wrong_outputs) AS wrong_outputs,
                    max(fault_neighbours.longest_stall_ms) AS longest_stall_ms,
                    max(fault_neighbours.slowdown) AS slowdown,
                    max(fault_neighbours.recovery_s) AS recovery_s
                   FROM store.fault_neighbours
                  WHERE ((fault_neighbours.trial_id = f.trial_id) AND (fault_neighbours.role = 'victim'::text) AND c.counts)) n
          GROUP BY f.run_id, f.study_id, f.arm, f.mode, f.origin, f.device_kind, f.fault, f.victim) t;
CREATE TABLE store.frontier (
    study_id uuid NOT NULL,
    scenario text NOT NULL,
    arm text NOT NULL,
    load double precision NOT NULL,
    mode text,
    origin text,
    device_kind text,
    tenants integer,
    throughput_figure text,
    latency_figure text,
    isolation text,
    dominated_by text,
    throughput double precision,
    latency_ms double precision,
    on_frontier boolean
);
CREATE VIEW results.frontier AS
 SELECT mode,
    origin,
    device_kind,
    study_id,
    scenario,
    arm,
    tenants,
    load,
    throughput_figure,
    throughput,
    latency_figure,
    latency_ms,
    isolation,
    on_frontier,
    dominated_by
   FROM store.frontier t;
CREATE TABLE store.history (
    run_id uuid NOT NULL,
    load double precision NOT NULL,
    figure text NOT NULL,
    series text NOT NULL,
    subject_id uuid NOT NULL,
    value double precision,
    usual_value double precision,
    change_pct double precision,
    noise_pct double precision,
    reference_runs integer,
    verdict text,
    setup_changes text[]
);
CREATE VIEW results.history AS
 SELECT t.run_id,
    t.load,
    t.figure,
    r.study_id,
    t.series,
    r.started_at AS measured_at,
    r.site,
    r.mode,
    r.origin,
    r.device_kind,
    r.model,
    r.tenants,
    t.value,
    t.usual_value,
    t.reference_runs,
    t.change_pct,
    t.noise_pct,
    t.verdict,
    t.setup_changes
   FROM (store.history t
     JOIN store.runs r USING (run_id));
CREATE TABLE store.imported_rows (
    subject_id uuid NOT NULL,
    source text NOT NULL,
    line integer NOT NULL,
    run_id uuid NOT NULL,
    point_id uuid,
    trial_ids uuid[],
    cells jsonb NOT NULL
);
CREATE VIEW results.imported_rows AS
 SELECT subject_id,
    source,
    line,
    run_id,
    point_id,
    trial_ids,
    cells
   FROM store.imported_rows t;
CREATE TABLE store.imports (
    subject_id uuid NOT NULL,
    source text NOT NULL,
    kind text NOT NULL,
    digest text NOT NULL,
    options jsonb NOT NULL,
    unused_columns text[] NOT NULL,
    imported_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE VIEW results.imports AS
 SELECT subject_id,
    source,
    kind,
    digest,
    options,
    unused_columns,
    imported_at
   FROM store.imports t;
CREATE VIEW results.points AS
 SELECT t.point_id,
    t.run_id,
    r.study_id,
    t.attempt,
    r.mode,
    r.origin,
    r.device_kind,
    t.device,
    r.tenants,
    t.trial,
    t.concurrency,
    a.verified,
    ARRAY( SELECT jsonb_object_keys(t.flags) AS jsonb_object_keys
          ORDER BY (jsonb_object_keys(t.flags))) AS flags,
    t.flags AS flag_reasons,
    ((a.verified OR (r.origin = 'imported'::text)) AND (t.flags = '{}'::jsonb)) AS rankable,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((t.window_start_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS window_start,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((t.window_end_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS window_end,
    (((t.window_end_ns - t.window_start_ns))::double precision / ('1000000000'::numeric)::double precision) AS window_s,
    t.start_spread_ms,
    t.edge_error_pct,
    ( SELECT avg(s.other_cpu_cores) AS avg
           FROM store.device_samples s
          WHERE (((s.run_id = t.run_id) AND (s.device = t.device) AND (s.tenant = ''::text)) AND ((s.sampled_at >= to_timestamp(((((t.window_start_ns)::numeric / '1000000000'::numeric) + (1)::numeric))::double precision)) AND (s.sampled_at <= to_timestamp((((t.window_end_ns)::numeric / '1000000000'::numeric))::double precision))))) AS other_cpu_cores,
    t.requests,
    t.failed_requests,
    t.input_tokens,
    t.output_tokens,
    t.cached_tokens,
    t.window_tokens,
    t.tokens_per_s,
    t.tokens_per_s_summed,
    t.tokens_per_s_span,
    t.ttft_p50_ms,
    t.ttft_p99_ms,
    t.itl_p50_ms,
    t.itl_p99_ms,
    t.latency_p50_ms,
    t.latency_p99_ms,
    r.arm,
    t.gpu_uuid,
    t.energy_j,
    t.energy_method,
    t.energy_coverage_pct,
    t.power_mean_w,
    t.joules_per_token,
    ( SELECT ((100)::double precision * (avg((((s.clock_event_mask & (236)::bigint) <> 0))::integer))::double precision)
           FROM store.device_samples s
          WHERE (((s.run_id = t.run_id) AND (s.device = t.device) AND (s.tenant = ''::text)) AND ((s.sampled_at >= to_timestamp(((((t.window_start_ns)::numeric / '1000000000'::numeric))::double precision - (COALESCE(a.clock_offset_ms, (0)::double precision) / ('1000'::numeric)::double precision)))) AND (s.sampled_at <= to_timestamp(((((t.window_end_ns)::numeric / '1000000000'::numeric))::double precision - (COALESCE(a.clock_offset_ms, (0)::double precision) / ('1000'::numeric)::double precision))))))) AS throttled_pct,
    a.clock_offset_ms,
    r.round,
    t.arrival,
    t.load,
        CASE
            WHEN (t.arrival <> 'closed'::text) THEN t.load
            ELSE NULL::double precision
        END AS request_rate_per_s,
    COALESCE(t.stated_trials, 1) AS trials,
    t.goodput_tokens_per_s,
    t.slo_attainment_pct,
    t.slo_met,
    COALESCE(t.stated_worst_ttft_p99_ms, ( SELECT max(o.ttft_p99_ms) AS max
           FROM store.tenant_points o
          WHERE (o.point_id = t.point_id))) AS worst_ttft_p99_ms,
    COALESCE(t.stated_worst_itl_p99_ms, ( SELECT max(o.itl_p99_ms) AS max
           FROM store.tenant_points o
          WHERE (o.point_id = t.point_id))) AS worst_itl_p99_ms,
    t.fairness,
    (((NULLIF(((r.settings ->> 'price_per_hour'::text))::double precision, (0)::double precision) * ('1000000'::numeric)::double precision) / (3600)::double precision) / NULLIF(t.tokens_per_s, (0)::double precision)) AS cost_per_million_tokens,
    t.overlap_pct,
    COALESCE(t.stated_cache_hit_pct, (((100.0)::double precision * (t.cached_tokens)::double precision) / (NULLIF(t.input_tokens, 0))::double precision), ( SELECT (((100)::double precision * (sum(o.prefix_cache_hit_tokens))::double precision) / (NULLIF(sum(o.prefix_cache_query_tokens), (0)::numeric))::double precision)
           FROM store.tenant_points o
          WHERE (o.point_id = t.point_id))) AS cache_hit_pct,
    t.generator_busy_pct,
    t.send_lag_p99_ms,
    ( SELECT ((100)::double precision * (avg((((s.clock_event_mask & (232)::bigint) <> 0))::integer))::double precision)
           FROM store.device_samples s
          WHERE (((s.run_id = t.run_id) AND (s.device = t.device) AND (s.tenant = ''::text)) AND ((s.sampled_at >= to_timestamp(((((t.window_start_ns)::numeric / '1000000000'::numeric))::double precision - (COALESCE(a.clock_offset_ms, (0)::double precision) / ('1000'::numeric)::double precision)))) AND (s.sampled_at <= to_timestamp(((((t.window_end_ns)::numeric / '1000000000'::numeric))::double precision - (COALESCE(a.clock_offset_ms, (0)::double precision) / ('1000'::numeric)::double precision))))))) AS overheated_pct,
    ( SELECT
                CASE
                    WHEN (count(*) = count(o.kv_cache_tokens)) THEN (sum(o.kv_cache_tokens))::bigint
                    ELSE NULL::bigint
                END AS "case"
           FROM store.tenant_points o
          WHERE (o.point_id = t.point_id)) AS kv_cache_tokens,
    ARRAY( SELECT f.flag
           FROM store.audit f
          WHERE (f.point_id = t.point_id)
          ORDER BY f.flag) AS audit_flags,
    ARRAY( SELECT DISTINCT unnest(f.bars) AS unnest
           FROM store.audit f
          WHERE (f.point_id = t.point_id)
          ORDER BY (unnest(f.bars))) AS barred
   FROM ((store.points t
     JOIN store.attempts a USING (run_id, attempt))
     JOIN store.runs r USING (run_id))
  WHERE (NOT t.superseded);
CREATE TABLE store.requests (
    run_id uuid NOT NULL,
    request_id text NOT NULL,
    attempt integer NOT NULL,
    point_id uuid,
    tenant text NOT NULL,
    is_warmup boolean NOT NULL,
    start_ns bigint NOT NULL,
    end_ns bigint NOT NULL,
    error_type text,
    error_message text,
    ttft_ms double precision,
    itl_ms double precision,
    latency_ms double precision,
    chunk_gaps_ms double precision[],
    input_tokens integer,
    output_tokens integer,
    cached_tokens integer
);
CREATE VIEW results.requests AS
 SELECT run_id,
    request_id,
    attempt,
    point_id,
    tenant,
    is_warmup,
    (error_type IS NULL) AS succeeded,
    error_type,
    error_message,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((start_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS started_at,
    ('1970-01-01 00:00:00+00'::timestamp with time zone + (((end_ns / 1000))::double precision * '00:00:00.000001'::interval)) AS ended_at,
    start_ns,
    end_ns,
    ttft_ms,
    itl_ms,
    latency_ms,
    chunk_gaps_ms,
    input_tokens,
    output_tokens,
    cached_tokens
   FROM store.requests t
  WHERE (NOT (EXISTS ( SELECT
           FROM store.points p
          WHERE ((p.point_id = t.point_id) AND p.superseded))));
CREATE VIEW results.runs AS
 SELECT t.run_id,
    t.study_id,
    t.arm,
    t.round,
    t.attempt,
    t.mode,
    t.origin,
    t.device_kind,
    t.status,
    t.failure,
    (a.verified AND (NOT (EXISTS ( SELECT
           FROM (store.points p
             JOIN store.attempts pa USING (run_id, attempt))
          WHERE ((p.run_id = t.run_id) AND (NOT p.superseded) AND (NOT pa.verified)))))) AS verified,
    t.site,
    t.node,
    t.device,
    t.model,
    t.model_revision,
    t.engine,
    t.prefix_caching,
    t.load_shares_device,
    t.tenants,
    t.usable_cores,
    t.planned_points,
    ( SELECT count(*) AS count
           FROM store.points p
          WHERE ((p.run_id = t.run_id) AND (NOT p.superseded))) AS stored_points,
    t.settings,
    a.versions,
    a.fingerprints,
    t.dag_id,
    t.dag_run_id,
    t.started_at,
    t.ended_at,
    t.gpus,
    t.execution,
    a.load_node,
    a.clock_offset_ms,
    a.clock_uncertainty_ms,
    t.deviations,
    t.planned_fault_trials
   FROM (store.runs t
     JOIN store.attempts a USING (run_id, attempt));
CREATE TABLE store.standings (
    study_id uuid NOT NULL,
    scenario text NOT NULL,
    arm text NOT NULL,
    mode text,
    origin text,
    device_kind text,
    tenants integer,
    standing text,
    reason text,
    figure text,
    isolation text,
    isolation_reason text,
    caveats text[],
    load double precision,
    throughput double precision,
    throughput_low double precision,
    throughput_high double precision,
    goodput_tokens_per_s double precision,
    fairness double precision,
    joules_per_token double precision,
    cost_per_million_tokens double precision,
    rounds integer
);
CREATE VIEW results.standings AS
 SELECT mode,
    origin,
    device_kind,
    study_id,
    scenario,
    arm,
    tenants,
    standing,
    reason,
    caveats,
    load,
    figure,
    throughput,
    throughput_low,
    throughput_high,
    rounds,
    goodput_tokens_per_s,
    fairness,
    joules_per_token,
    cost_per_million_tokens,
    isolation,
    isolation_reason
   FROM store.standings t;
CREATE TABLE store.studies (
    study_id uuid NOT NULL,
    dag_run_id text,
    settings jsonb NOT NULL,
    status text NOT NULL,
    failure text,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    ended_at timestamp with time zone,
    skipped_arms jsonb,
    estimated_device_s double precision,
    searches jsonb,
    origin text DEFAULT 'measured'::text NOT NULL,
    name text,
    credit text,
    conf jsonb,
    CONSTRAINT studies_status CHECK ((status = ANY (ARRAY['running'::text, 'succeeded'::text, 'failed'::text])))
);
CREATE TABLE store.study_slots (
    study_id uuid NOT NULL,
    "position" integer NOT NULL,
    round integer NOT NULL,
    arm text NOT NULL,
    dag_id text NOT NULL,
    dag_run_id text NOT NULL
);
CREATE VIEW results.studies AS
 SELECT study_id,
    dag_run_id,
    status,
    failure,
    ARRAY( SELECT jsonb_array_elements_text((t.settings -> 'modes'::text)) AS jsonb_array_elements_text) AS modes,
    ((settings ->> 'rounds'::text))::integer AS rounds,
    ( SELECT count(*) AS count
           FROM store.study_slots s
          WHERE (s.study_id = t.study_id)) AS planned_runs,
    ( SELECT count(*) AS count
           FROM store.runs r
          WHERE ((r.study_id = t.study_id) AND (r.status = 'succeeded'::text))) AS succeeded_runs,
    settings,
    started_at,
    ended_at,
    ARRAY( SELECT jsonb_array_elements_text(COALESCE((t.settings -> 'arms'::text), (t.settings -> 'modes'::text))) AS jsonb_array_elements_text) AS arms,
    COALESCE(skipped_arms, '{}'::jsonb) AS skipped_arms,
    origin,
    name,
    credit,
    estimated_device_s
   FROM store.studies t;
CREATE VIEW results.tenant_steps AS
 SELECT t.study_id,
    search.name AS searched_arm,
    t.round,
    (count.tenants)::integer AS tenants,
    (row_number() OVER (PARTITION BY t.study_id, search.name, t.round ORDER BY t."position"))::integer AS step,
    t.arm,
    r.run_id,
        CASE
            WHEN ((r.status = 'succeeded'::text) AND p.all_met) THEN 'met'::text
            WHEN ((r.status <> 'running'::text) AND p.any_missed) THEN 'missed'::text
            ELSE 'unknown'::text
        END AS verdict,
    r.failure,
    p.attainment AS slo_attainment_pct,
    p.goodput AS goodput_tokens_per_s
   FROM (((((store.studies s
     CROSS JOIN LATERAL jsonb_each(s.searches) search(name, plan))
     CROSS JOIN LATERAL jsonb_each_text((search.plan -> 'arms'::text)) count(tenants, arm))
     JOIN store.study_slots t ON (((t.study_id = s.study_id) AND (t.arm = count.arm))))
     LEFT JOIN LATERAL ( SELECT r_1.run_id,
            r_1.study_id,
            r_1.round,
            r_1.arm,
            r_1.dag_id,
            r_1.dag_run_id,
            r_1.attempt,
            r_1.mode,
            r_1.origin,
            r_1.device_kind,
            r_1.site,
            r_1.node,
            r_1.device,
            r_1.model,
            r_1.model_revision,
            r_1.engine,
            r_1.prefix_caching,
            r_1.load_shares_device,
            r_1.tenants,
            r_1.usable_cores,
            r_1.planned_points,
            r_1.settings,
            r_1.status,
            r_1.failure,
            r_1.started_at,
            r_1.ended_at,
            r_1.gpus,
            r_1.execution,
            r_1.deviations,
            r_1.planned_fault_trials
           FROM store.runs r_1
          WHERE ((r_1.study_id = t.study_id) AND (r_1.arm = t.arm) AND (r_1.round = t.round))
          ORDER BY r_1.started_at DESC
         LIMIT 1) r ON (true))
     CROSS JOIN LATERAL ( SELECT bool_and(COALESCE(p_1.slo_met, false)) AS all_met,
            min(p_1.slo_attainment_pct) AS attainment,
            avg(p_1.goodput_tokens_per_s) AS goodput,
            bool_or(((NOT p_1.slo_met) AND a.verified AND ((r.status = 'succeeded'::text) OR (p_1.flags = '{}'::jsonb) OR ((((p_1.flags - 'errors'::text) - 'short_window'::text) = '{}'::jsonb) AND (EXISTS ( SELECT
                   FROM store.tenant_points o
                  WHERE ((o.point_id = p_1.point_id) AND (o.requests > 0) AND ((o.slo_attainment_pct + (((100.0 * (o.failed_requests)::numeric) / (NULLIF((o.requests + o.failed_requests), 0))::numeric))::double precision) < (((r.settings ->> 'slo_percentile'::text))::double precision - (0.000000001)::double precision))))))))) AS any_missed
           FROM (store.points p_1
             JOIN store.attempts a USING (run_id, attempt))
          WHERE ((p_1.run_id = r.run_id) AND (NOT p_1.superseded))) p);
CREATE VIEW results.tenant_capacities AS
 SELECT t.study_id,
    search.name AS searched_arm,
    rounds.round,
    (search.plan ->> 'mode'::text) AS mode,
    t.origin,
    ( SELECT min(r.device_kind) AS min
           FROM store.runs r
          WHERE (r.study_id = t.study_id)) AS device_kind,
    state.settled,
    COALESCE(found.most,
        CASE
            WHEN (found.missed = 1) THEN 0
            ELSE NULL::integer
        END) AS most_tenants,
    COALESCE(unfit.tenants, found.missed) AS fewest_missed,
        CASE
            WHEN (NOT state.settled) THEN NULL::text
            WHEN (unfit.tenants IS NOT NULL) THEN 'fit'::text
            WHEN (found.missed IS NOT NULL) THEN 'slo'::text
            ELSE 'max_tenants'::text
        END AS limited_by,
    COALESCE(unfit.reason, (('its worst tenant had '::text || trunc((found.missed_pct)::numeric, 1)) || '% of requests within the limits'::text)) AS miss_reason,
    (found.runs)::integer AS runs,
    found.run_id,
    best.arm,
    found.slo_attainment_pct,
    found.goodput_tokens_per_s,
    (((NULLIF(((best.settings ->> 'price_per_hour'::text))::double precision, (0)::double precision) * ('1000000'::numeric)::double precision) / (3600)::double precision) / NULLIF(found.goodput_tokens_per_s, (0)::double precision)) AS cost_per_million_good_tokens,
    (NULLIF(((best.settings ->> 'price_per_hour'::text))::double precision, (0)::double precision) / (found.most)::double precision) AS cost_per_tenant_hour,
    ARRAY( SELECT DISTINCT f.flag
           FROM (store.audit f
             JOIN store.points p USING (point_id))
          WHERE ((p.run_id = found.run_id) AND (NOT p.superseded) AND ('tokens_per_s'::text = ANY (f.bars)))
          ORDER BY f.flag) AS barred_by
   FROM ((((((store.studies t
     CROSS JOIN LATERAL jsonb_each(t.searches) search(name, plan))
     CROSS JOIN LATERAL generate_series(1, ((t.settings ->> 'rounds'::text))::integer) rounds(round))
     CROSS JOIN LATERAL ( WITH steps AS (
                 SELECT s.study_id,
                    s.searched_arm,
                    s.round,
                    s.tenants,
                    s.step,
                    s.arm,
                    s.run_id,
                    s.verdict,
                    s.failure,
                    s.slo_attainment_pct,
                    s.goodput_tokens_per_s
                   FROM results.tenant_steps s
                  WHERE ((s.study_id = t.study_id) AND (s.searched_arm = search.name) AND (s.round = rounds.round))
                ), missed AS (
                 SELECT min(steps.tenants) AS tenants
                   FROM steps
                  WHERE (steps.verdict = 'missed'::text)
                ), best AS (
                 SELECT s.study_id,
                    s.searched_arm,
                    s.round,
                    s.tenants,
                    s.step,
                    s.arm,
                    s.run_id,
                    s.verdict,
                    s.failure,
                    s.slo_attainment_pct,
                    s.goodput_tokens_per_s
                   FROM steps s,
                    missed missed_1
                  WHERE ((s.verdict = 'met'::text) AND ((s.tenants < missed_1.tenants) IS NOT FALSE))
                  ORDER BY s.tenants DESC
                 LIMIT 1
                )
         SELECT best_1.tenants AS most,
            best_1.run_id,
            best_1.goodput_tokens_per_s,
            best_1.slo_attainment_pct,
            missed.tenants AS missed,
            ( SELECT steps.slo_attainment_pct
                   FROM steps
                  WHERE (steps.tenants = missed.tenants)) AS missed_pct,
            ( SELECT count(steps.run_id) AS count
                   FROM steps) AS runs
           FROM (missed
             LEFT JOIN best best_1 ON (true))) found)
     CROSS JOIN LATERAL ( SELECT (count(*) = 0) AS settled
           FROM jsonb_object_keys((search.plan -> 'arms'::text)) tenants(tenants)
          WHERE (((tenants.tenants)::integer > COALESCE(found.most, 0)) AND (((tenants.tenants)::integer < found.missed) IS NOT FALSE))) state)
     LEFT JOIN LATERAL ( SELECT (unfit_1.tenants)::integer AS tenants,
            unfit_1.reason
           FROM jsonb_each_text((search.plan -> 'unfit'::text)) unfit_1(tenants, reason)
          WHERE (((unfit_1.tenants)::integer > COALESCE(found.most, ( SELECT min((fit.fit)::integer) AS min
                   FROM jsonb_object_keys((search.plan -> 'arms'::text)) fit(fit)))) AND (((unfit_1.tenants)::integer < found.missed) IS NOT FALSE) AND (NOT (EXISTS ( SELECT
                   FROM jsonb_object_keys((search.plan -> 'arms'::text)) fit(fit)
                  WHERE ((NOT state.settled) AND ((fit.fit)::integer > (unfit_1.tenants)::integer))))))
          ORDER BY (unfit_1.tenants)::integer
         LIMIT 1) unfit ON (true))
     LEFT JOIN store.runs best ON ((best.run_id = found.run_id)));
CREATE VIEW results.tenant_points AS
 SELECT t.point_id,
    t.tenant,
    p.run_id,
    p.mode,
    p.origin,
    p.device_kind,
    t.share,
    t.concurrency,
    t.granted_cores,
    t.cpu_limit_cores,
    t.memory_limit_mib,
    t.threads,
    used.cpu_used_cores,
    used.memory_peak_mib,
    t.requests,
    t.failed_requests,
    t.input_tokens,
    t.output_tokens,
    t.cached_tokens,
    t.window_tokens,
    t.tokens_per_s,
    t.tokens_per_s_summed,
    t.tokens_per_s_span,
    t.ttft_p50_ms,
    t.ttft_p99_ms,
    t.itl_p50_ms,
    t.itl_p99_ms,
    t.latency_p50_ms,
    t.latency_p99_ms,
    t.compute_share,
    t.memory_share,
    t.gpu_memory_mib,
    t.gpu_memory_seen_mib,
    t.sms,
    t.compute_limit_pct,
    used.sm_utilization_pct,
    used.gpu_memory_peak_mib,
    t.kv_cache_tokens,
    t.prefix_cache_hit_tokens,
    t.prefix_cache_query_tokens,
    t.model,
    t.request_rate_per_s,
    t.goodput_tokens_per_s,
    t.slo_attainment_pct
   FROM ((store.tenant_points t
     JOIN results.points p USING (point_id))
     LEFT JOIN LATERAL ( SELECT avg(s.cpu_used_cores) AS cpu_used_cores,
            max(s.memory_used_mib) AS memory_peak_mib,
            avg(s.sm_utilization_pct) AS sm_utilization_pct,
            max(s.gpu_memory_used_mib) AS gpu_memory_peak_mib
           FROM store.device_samples s,
            LATERAL ( SELECT (COALESCE(p.clock_offset_ms, (0)::double precision) * '00:00:00.001'::interval) AS "?column?") c(ahead)
          WHERE (((s.run_id = p.run_id) AND (s.tenant = t.tenant)) AND (s.device = ANY (ARRAY[p.device, 'host'::text])) AND ((s.sampled_at >= ((p.window_start + '00:00:01'::interval) - c.ahead)) AND (s.sampled_at <= (p.window_end - c.ahead))))) used ON (true));
CREATE TABLE store.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE store.judged (
    subject_id uuid NOT NULL,
    rules integer NOT NULL
);
CREATE TABLE store.tenants (
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    tenant text NOT NULL,
    pod_uid text,
    device text,
    gpu_memory_seen_mib integer,
    sms integer,
    kv_cache_tokens bigint
);
INSERT INTO store.alembic_version VALUES ('0007');
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000002', 1, true, '{}', '{"f": "1"}', NULL, '2026-12-25 21:30:24.715106+00', '2026-12-25 21:30:24.962428+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000003', 1, false, '{}', '{"f": "1"}', NULL, '2026-12-25 21:30:25.200699+00', NULL, NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000004', 1, true, '{}', '{"f": "1"}', 'only 1 of 2 points were measured', '2026-12-25 21:30:25.424715+00', '2026-12-25 21:30:25.61692+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000006', 1, true, '{}', '{"f": "1"}', NULL, '2026-12-25 21:30:25.837146+00', '2026-12-25 21:30:25.975609+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000007', 1, true, '{}', '{"f": "1"}', NULL, '2026-12-25 21:30:26.027041+00', '2026-12-25 21:30:26.134927+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('ecca2889-2ef2-55c5-9f2f-b3452599590b', 1, false, '{}', '{}', NULL, '2026-12-25 21:30:28.705784+00', '2026-12-25 21:30:28.705784+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('1ed7e94d-7dc7-5477-84f9-05c9cf06db7e', 1, false, '{}', '{}', NULL, '2026-12-25 21:30:28.705784+00', '2026-12-25 21:30:28.705784+00', NULL, NULL, NULL);
INSERT INTO store.audit VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', 'few_requests', '00000000-0000-0000-0000-000000000001', '4 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', 'few_requests', '00000000-0000-0000-0000-000000000001', '4 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'few_requests', '00000000-0000-0000-0000-000000000004', '4 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('c672e4d6-dcac-58ca-ba97-1cf88940aa30', 'few_requests', '00000000-0000-0000-0000-000000000005', '2 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('cd344825-008b-5353-9ab5-70bd4c10a193', 'few_requests', '00000000-0000-0000-0000-000000000007', '4 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'few_requests', '00000000-0000-0000-0000-000000000003', '4 requests; a p99 needs 100', '{ttft_p99_ms,itl_p99_ms}');
INSERT INTO store.audit VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'mode_not_proven', '00000000-0000-0000-0000-000000000003', 'the mode was not proven in force before and after the load', '{tokens_per_s,tokens_per_s_span,tokens_per_s_summed,goodput_tokens_per_s,ttft_p50_ms,ttft_p99_ms,itl_p50_ms,itl_p99_ms,joules_per_token}');
INSERT INTO store.audit VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'throttling', '00000000-0000-0000-0000-000000000003', 'the power cap held the clocks down 100% of the time', '{}');
INSERT INTO store.comparisons VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'all', 'mig', 'exclusive', 'per_device', 4, 'tokens_per_s', 'mig', 'imported', 'gpu', 2, 4, 90, 100.5, 0.8955223880597015, NULL, NULL, NULL, 5, 1, 'no_interval', 'one round gives no interval', '{}', '{}');
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000002', 'cpu', '', '2027-01-15 08:00:03+00', 1, 90, 0.25, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000002', 'cpu', 'tenant-1', '2027-01-15 08:00:03+00', 1, NULL, NULL, 1.5, NULL, '{"memory_used_mib": "gone"}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:00+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 0, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:02+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 600, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:04+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 1200, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:06+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 1800, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:08+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 2400, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:10+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 3000, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'tokens_per_s', 'cpu_quota', 'measured', 'cpu', 2, 6.4, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'tokens_per_s_span', 'cpu_quota', 'measured', 'cpu', 2, 15.058823529411764, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'tokens_per_s_summed', 'cpu_quota', 'measured', 'cpu', 2, 6.4, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'ttft_p50_ms', 'cpu_quota', 'measured', 'cpu', 2, 100, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'ttft_p99_ms', 'cpu_quota', 'measured', 'cpu', 2, 100, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'itl_p50_ms', 'cpu_quota', 'measured', 'cpu', 2, 10, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'itl_p99_ms', 'cpu_quota', 'measured', 'cpu', 2, 10, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'tokens_per_s', 'cpu_quota', 'measured', 'cpu', 2, 6.4, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'tokens_per_s_span', 'cpu_quota', 'measured', 'cpu', 2, 15.058823529411764, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'tokens_per_s_summed', 'cpu_quota', 'measured', 'cpu', 2, 6.4, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'ttft_p50_ms', 'cpu_quota', 'measured', 'cpu', 2, 100, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'ttft_p99_ms', 'cpu_quota', 'measured', 'cpu', 2, 100, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'itl_p50_ms', 'cpu_quota', 'measured', 'cpu', 2, 10, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'itl_p99_ms', 'cpu_quota', 'measured', 'cpu', 2, 10, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'tokens_per_s', 'cpu_shared', 'measured', 'cpu', 1, 3.2, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'tokens_per_s_span', 'cpu_shared', 'measured', 'cpu', 1, 7.529411764705882, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'tokens_per_s_summed', 'cpu_shared', 'measured', 'cpu', 1, 3.2, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'goodput_tokens_per_s', 'cpu_shared', 'measured', 'cpu', 1, 3.2, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'ttft_p50_ms', 'cpu_shared', 'measured', 'cpu', 1, 100, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'ttft_p99_ms', 'cpu_shared', 'measured', 'cpu', 1, 100, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'itl_p50_ms', 'cpu_shared', 'measured', 'cpu', 1, 10, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'itl_p99_ms', 'cpu_shared', 'measured', 'cpu', 1, 10, NULL, NULL, 1, '{few_requests}');
INSERT INTO store.estimates VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'all', 'exclusive', 4, 'tokens_per_s', 'exclusive', 'imported', 'gpu', 1, 100.5, NULL, NULL, 1, '{}');
INSERT INTO store.estimates VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'all', 'mig', 4, 'tokens_per_s', 'mig', 'imported', 'gpu', 2, 90, NULL, NULL, 1, '{}');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000002', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:24.776271+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000002', 1, 'after', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:24.939306+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000003', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:25.286176+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000004', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:25.511185+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000004', 1, 'after', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:25.597325+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000006', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:25.865583+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000006', 1, 'after', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:25.95207+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000007', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:26.050036+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000007', 1, 'after', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 21:30:26.11496+00');
INSERT INTO store.fault_trials VALUES ('09cc6db8-f2be-5560-a199-8da28a0f4a7d', '00000000-0000-0000-0000-000000000004', 1, 1, 'oom', 'server', 'fatal', false, true, NULL, 'killed', 'cpu', NULL, NULL, NULL);
INSERT INTO store.fault_trials VALUES ('8e9bc6d8-e9b9-5a99-aed8-6f7f2fae124e', '00000000-0000-0000-0000-000000000004', 1, 1, 'trap', 'loop', 'not_applicable', false, false, 'only a GPU has this fault', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.frontier VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 2, 'cpu_quota', 'measured', 'cpu', 2, 'tokens_per_s', 'ttft_p50_ms', 'untested', NULL, 6.4, 100, true);
INSERT INTO store.frontier VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 4, 'cpu_quota', 'measured', 'cpu', 2, 'tokens_per_s', 'ttft_p50_ms', 'untested', NULL, 6.4, 100, true);
INSERT INTO store.frontier VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 1, 'cpu_shared', 'measured', 'cpu', 1, 'tokens_per_s', 'ttft_p50_ms', 'isolated', NULL, 3.2, 100, true);
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 2, 'itl_p50_ms', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 10, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 2, 'tokens_per_s', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 6.4, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 2, 'ttft_p50_ms', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 100, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 4, 'itl_p50_ms', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 10, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 4, 'tokens_per_s', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 6.4, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000002', 4, 'ttft_p50_ms', '068fe2d2f453', '00000000-0000-0000-0000-000000000001', 100, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000004', 2, 'itl_p50_ms', '82fcb7dccdb0', '00000000-0000-0000-0000-000000000004', 10, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000004', 2, 'tokens_per_s', '82fcb7dccdb0', '00000000-0000-0000-0000-000000000004', 6.4, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000004', 2, 'ttft_p50_ms', '82fcb7dccdb0', '00000000-0000-0000-0000-000000000004', 100, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000006', 1, 'itl_p50_ms', '528f3513611e', '00000000-0000-0000-0000-000000000005', 10, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000006', 1, 'tokens_per_s', '528f3513611e', '00000000-0000-0000-0000-000000000005', 3.2, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000006', 1, 'ttft_p50_ms', '528f3513611e', '00000000-0000-0000-0000-000000000005', 100, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000007', 1, 'itl_p50_ms', '7b55af2f0b60', '00000000-0000-0000-0000-000000000007', 10, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000007', 1, 'tokens_per_s', '7b55af2f0b60', '00000000-0000-0000-0000-000000000007', 6.4, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.history VALUES ('00000000-0000-0000-0000-000000000007', 1, 'ttft_p50_ms', '7b55af2f0b60', '00000000-0000-0000-0000-000000000007', 100, NULL, NULL, NULL, 0, 'too_little_history', '{}');
INSERT INTO store.imported_rows VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'own.csv', 2, 'ecca2889-2ef2-55c5-9f2f-b3452599590b', 'eddb4006-c83c-513b-bfb0-d9df02157fd2', NULL, '{"arm": "exclusive", "note": "first", "tenants": "1", "concurrency": "4", "tokens_per_s": "100.5"}');
INSERT INTO store.imported_rows VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'own.csv', 3, '1ed7e94d-7dc7-5477-84f9-05c9cf06db7e', 'd423c2fb-ab17-5a11-9732-9ae5445da458', NULL, '{"arm": "mig", "note": "second", "tenants": "2", "concurrency": "4", "tokens_per_s": "90"}');
INSERT INTO store.imports VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'own.csv', 'table', '5b7de10e9c39adc211f55971e852a9ad82607c0d515b7d872a3939295f41f93a', '{"given": {}, "separator": ","}', '{note}', '2026-12-25 21:30:28.705784+00');
INSERT INTO store.judged VALUES ('00000000-0000-0000-0000-000000000001', 1);
INSERT INTO store.judged VALUES ('00000000-0000-0000-0000-000000000004', 1);
INSERT INTO store.judged VALUES ('00000000-0000-0000-0000-000000000005', 1);
INSERT INTO store.judged VALUES ('00000000-0000-0000-0000-000000000007', 1);
INSERT INTO store.judged VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 1);
INSERT INTO store.judged VALUES ('00000000-0000-0000-0000-000000000003', 1);
INSERT INTO store.points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', '00000000-0000-0000-0000-000000000002', 1, 'cpu', 1, 2, false, '02faab03e3927240bbebf78d33524becc17cf1398aa59ddbbac89777d21425ae', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2, 1, 100, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', '00000000-0000-0000-0000-000000000002', 1, 'cpu', 1, 4, false, '399068e814496f483162bab651f1b0289a523bb6cd34098fdc81cadccd7ed37a', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 4, 1, 100, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', '00000000-0000-0000-0000-000000000003', 1, 'gpu0', 1, 2, false, '859c470936551feb2e8328a0ffb1621e357ee1da884940b70b404b00ce2fd27d', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, 'GPU-00000000-0000-0000-0000-000000000000', 'counter', 3000, 100, 300, 46.875, NULL, NULL, 2, 1, 100, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('40a25434-86ea-5381-ad04-e0a0e4ec12a7', '00000000-0000-0000-0000-000000000004', 1, 'cpu', 1, 2, false, '923a11645f2a353b4e6da14907f4c4a8b0967c8853a67cab07fd110311aefc0d', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2, 1, 100, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('c672e4d6-dcac-58ca-ba97-1cf88940aa30', '00000000-0000-0000-0000-000000000006', 1, 'cpu', 1, 1, false, 'b051e8a9d98794c36a57f75dda7b373faea8ea8b25609875bad7a49f40656376', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL, 3.2, 100, 1, NULL, 100, NULL, NULL, true, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('cd344825-008b-5353-9ab5-70bd4c10a193', '00000000-0000-0000-0000-000000000007', 1, 'cpu', 1, NULL, false, '587f803370a4caa5d2655e3ccdc27ce50581f1f2814ad11a156faa0706fde445', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL, 6.4, 100, 1, 1, 100, NULL, 1, true, 'poisson', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('eddb4006-c83c-513b-bfb0-d9df02157fd2', 'ecca2889-2ef2-55c5-9f2f-b3452599590b', 1, 'device', 1, 4, false, '5b7de10e9c39adc211f55971e852a9ad82607c0d515b7d872a3939295f41f93a', '{}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 100.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 4, NULL, NULL, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('d423c2fb-ab17-5a11-9732-9ae5445da458', '1ed7e94d-7dc7-5477-84f9-05c9cf06db7e', 1, 'device', 1, 4, false, '5b7de10e9c39adc211f55971e852a9ad82607c0d515b7d872a3939295f41f93a', '{}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 90, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 4, NULL, NULL, NULL, NULL, NULL, 'closed', NULL, NULL, NULL, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '3b0365f6-666c-42cf-bc6a-ea6abef750f1', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'be1de112-1d77-4d87-9184-c77fc4845d35', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'bea86858-dc3f-4c8c-85df-eb9fca5b3cd0', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'db3ad35c-c731-4139-9efd-b7233374831f', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'c810dedf-bd57-4d51-a36c-c789fe63b6dc', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '08ef6800-a711-4b1a-832d-140abcad11c4', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '785444d1-bb0e-4d3a-91f7-d76aa3b21fad', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '23b1cff6-9b97-4a24-bc94-9e900ed6223f', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', 'c6a90a20-b2a3-465c-b81b-36d44edbea34', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', '6c973ee9-4452-4e49-b105-ad53033559a6', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', 'b075a146-ba2e-49c4-944d-a2f6b7f38a9d', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', '98990f4b-fddd-48d9-9f37-acbbc513051c', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000004', '4c80d8c9-0d0a-441e-8e57-ac4d9c391d4f', 1, '40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000004', '14a38f0a-c2aa-4d2d-9044-039d58df0537', 1, '40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000004', 'ea6c39d0-8187-41eb-9d69-2747fbd3084a', 1, '40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000004', 'ae31502c-b40b-418f-a355-d8485b15c714', 1, '40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000006', '1dfbc4c8-5ed6-43d4-a261-cba70144fb63', 1, 'c672e4d6-dcac-58ca-ba97-1cf88940aa30', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000006', '510f0557-e885-4647-90b5-c37f0cb4fb3f', 1, 'c672e4d6-dcac-58ca-ba97-1cf88940aa30', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000007', '7d2a4f68-d485-4197-b53c-a7e914f5bc49', 1, 'cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-1', false, 1800000000001000000, 1800000000251000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000007', '81486dd4-888c-4e7b-93d0-af73f1ad3ca6', 1, 'cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-1', false, 1800000004001000000, 1800000004251000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000007', 'db3003ed-1e5e-4be5-9930-fc8527ec2575', 1, 'cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-2', false, 1800000000001000000, 1800000000251000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000007', 'ac30ac0c-ed64-4129-88ee-a049a49cd38b', 1, 'cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-2', false, 1800000004001000000, 1800000004251000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000002', '00000000-0000-0000-0000-000000000001', 1, 'cpu_quota', 'bench_cpu_quota', 'manual', 1, 'cpu_quota', 'measured', 'cpu', 'example', 'example-node', 'cpu', 'smollm2-135m', '12fd25f77366fa6b3b4b768ec3050bf629380bac', 'llamacpp', false, false, 2, 8, 2, '{"seed": 42, "site": "example", "model": "smollm2-135m", "rates": [], "share": "equal", "suite": "quick", "trace": "", "engine": "llamacpp", "faults": [], "models": [], "search": "none", "trials": 1, "arrival": "closed", "tenants": 2, "victims": ["server", "loop"], "isolation": "none", "burstiness": 0.25, "duration_s": 15, "load_split": "equal", "slo_itl_ms": 0.0, "concurrency": [2, 4], "slo_ttft_ms": 0.0, "fault_trials": 2, "input_tokens": 16, "output_tokens": 16, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'succeeded', NULL, '2026-12-25 21:30:24.715106+00', '2026-12-25 21:30:24.962428+00', NULL, NULL, NULL, 0);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000006', '00000000-0000-0000-0000-000000000005', 1, 'cpu_shared-tenants_1', 'bench_cpu_shared', 'study_000000000000_cpu_shared-tenants_1_round1', 1, 'cpu_shared', 'measured', 'cpu', 'example', 'example-node', 'cpu', 'smollm2-135m', '12fd25f77366fa6b3b4b768ec3050bf629380bac', 'llamacpp', false, false, 1, 8, 1, '{"seed": 42, "site": "example", "model": "smollm2-135m", "rates": [], "share": "equal", "suite": "quick", "trace": "", "engine": "llamacpp", "faults": [], "models": [], "search": "none", "trials": 1, "arrival": "closed", "tenants": 1, "victims": ["server", "loop"], "isolation": "none", "burstiness": 0.25, "duration_s": 10, "load_split": "equal", "slo_itl_ms": 0.0, "concurrency": [1], "slo_ttft_ms": 200.0, "fault_trials": 2, "input_tokens": 16, "output_tokens": 16, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'succeeded', NULL, '2026-12-25 21:30:25.837146+00', '2026-12-25 21:30:25.975609+00', NULL, NULL, NULL, 0);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000003', NULL, NULL, 'hami', 'bench_hami', 'manual', 1, 'hami', 'measured', 'gpu', 'example-gpu', 'example-gpu-node', 'gpu0', 'qwen3-4b', '1cfa9a7208912126459214e8b04321603b3df60c', 'vllm', false, false, 2, NULL, 1, '{"gpus": 1, "seed": 42, "site": "example-gpu", "model": "qwen3-4b", "rates": [], "share": "equal", "suite": "default", "trace": "", "engine": "vllm", "faults": [], "models": [], "search": "none", "trials": 1, "arrival": "closed", "tenants": 2, "victims": ["server", "loop"], "execution": "graph", "isolation": "none", "burstiness": 0.25, "core_limit": true, "duration_s": 60, "load_split": "equal", "memory_use": 0.85, "slo_itl_ms": 0.0, "concurrency": [2], "slo_ttft_ms": 0.0, "fault_trials": 2, "input_tokens": 2048, "output_tokens": 256, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'running', NULL, '2026-12-25 21:30:25.200699+00', NULL, 1, 'graph', NULL, 0);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000004', NULL, NULL, 'cpu_shared', 'bench_cpu_shared', 'manual', 1, 'cpu_shared', 'measured', 'cpu', 'example', 'example-node', 'cpu', 'smollm2-135m', '12fd25f77366fa6b3b4b768ec3050bf629380bac', 'llamacpp', false, false, 2, 8, 2, '{"seed": 42, "site": "example", "model": "smollm2-135m", "rates": [], "share": "equal", "suite": "quick", "trace": "", "engine": "llamacpp", "faults": [], "models": [], "search": "none", "trials": 1, "arrival": "closed", "tenants": 2, "victims": ["server", "loop"], "isolation": "none", "burstiness": 0.25, "duration_s": 15, "load_split": "equal", "slo_itl_ms": 0.0, "concurrency": [2, 4], "slo_ttft_ms": 0.0, "fault_trials": 2, "input_tokens": 16, "output_tokens": 16, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'failed', 'only 1 of 2 points were measured', '2026-12-25 21:30:25.424715+00', '2026-12-25 21:30:25.61692+00', NULL, NULL, NULL, 0);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000007', NULL, NULL, 'cpu_quota', 'bench_cpu_quota', 'open', 1, 'cpu_quota', 'measured', 'cpu', 'example', 'example-node', 'cpu', 'smollm2-135m', '12fd25f77366fa6b3b4b768ec3050bf629380bac', 'llamacpp', false, false, 2, 8, 1, '{"seed": 42, "site": "example", "model": "smollm2-135m", "rates": [1.0], "share": "equal", "suite": "quick", "trace": "", "engine": "llamacpp", "faults": [], "models": [], "search": "none", "trials": 1, "arrival": "poisson", "tenants": 2, "victims": ["server", "loop"], "isolation": "none", "burstiness": 0.25, "duration_s": 10, "load_split": "equal", "slo_itl_ms": 0.0, "concurrency": [2, 4], "slo_ttft_ms": 500.0, "fault_trials": 2, "input_tokens": 16, "output_tokens": 16, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'succeeded', NULL, '2026-12-25 21:30:26.027041+00', '2026-12-25 21:30:26.134927+00', NULL, NULL, NULL, 0);
INSERT INTO store.runs VALUES ('ecca2889-2ef2-55c5-9f2f-b3452599590b', '68dea021-072c-54e0-80e4-104887dd8eed', 1, 'exclusive', NULL, NULL, 1, 'exclusive', 'imported', 'gpu', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, 1, '{}', 'succeeded', NULL, '2026-12-25 21:30:28.705784+00', '2026-12-25 21:30:28.705784+00', NULL, NULL, NULL, 0);
INSERT INTO store.runs VALUES ('1ed7e94d-7dc7-5477-84f9-05c9cf06db7e', '68dea021-072c-54e0-80e4-104887dd8eed', 1, 'mig', NULL, NULL, 1, 'mig', 'imported', 'gpu', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2, NULL, 1, '{}', 'succeeded', NULL, '2026-12-25 21:30:28.705784+00', '2026-12-25 21:30:28.705784+00', NULL, NULL, NULL, 0);
INSERT INTO store.standings VALUES ('00000000-0000-0000-0000-000000000001', 'all', 'cpu_quota', 'cpu_quota', 'measured', 'cpu', 2, 'recommended', 'the only one that qualifies', 'tokens_per_s', 'untested', 'no conclusive trial of oom, illegal_address, kill_busy', '{}', 2, 6.4, NULL, NULL, NULL, 1, NULL, NULL, 1);
INSERT INTO store.standings VALUES ('00000000-0000-0000-0000-000000000005', 'all', 'cpu_shared-tenants_1', 'cpu_shared', 'measured', 'cpu', 1, 'recommended', 'the only one that qualifies', 'tokens_per_s', 'isolated', 'it has no neighbour', '{"a tenant had under 100 requests, too few to show a p99","it met the SLO at the highest load tried, and may take more"}', 1, 3.2, NULL, NULL, 3.2, NULL, NULL, NULL, 1);
INSERT INTO store.standings VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'all', 'exclusive', 'exclusive', 'imported', 'gpu', 1, 'leads', 'the highest, but with no interval to say how surely', 'tokens_per_s', 'isolated', 'it has no neighbour', '{}', 4, 100.5, NULL, NULL, NULL, NULL, NULL, NULL, 1);
INSERT INTO store.standings VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', 'all', 'mig', 'mig', 'imported', 'gpu', 2, 'trails', '10.4% below exclusive, with no interval', 'tokens_per_s', 'untested', 'no conclusive trial of oom, illegal_address, trap, kill_busy', '{}', 4, 90, NULL, NULL, NULL, NULL, NULL, NULL, 1);
INSERT INTO store.studies VALUES ('00000000-0000-0000-0000-000000000001', 'study', '{"modes": ["cpu_quota"], "rounds": 1}', 'succeeded', NULL, '2026-12-25 21:30:24.634681+00', '2026-12-25 21:30:25.083536+00', '{}', NULL, '{}', 'measured', NULL, NULL, '{}');
INSERT INTO store.studies VALUES ('00000000-0000-0000-0000-000000000005', 'search', '{"arms": ["cpu_shared-tenants_1", "cpu_shared-tenants_2"], "seed": 42, "site": "example", "model": "smollm2-135m", "modes": ["cpu_shared", "cpu_shared"], "rates": [], "share": "equal", "suite": "quick", "trace": "", "engine": "llamacpp", "faults": [], "models": [], "rounds": 1, "search": "none", "trials": 1, "arrival": "closed", "tenants": 2, "victims": ["server", "loop"], "baseline": [], "load_per": "tenant", "isolation": "none", "burstiness": 0.25, "duration_s": 10, "load_split": "equal", "margin_pct": 5.0, "slo_itl_ms": 0.0, "concurrency": [1], "max_tenants": 2, "slo_ttft_ms": 200.0, "fault_trials": 2, "input_tokens": 16, "output_tokens": 16, "price_per_hour": 0.0, "slo_percentile": 99.0}', 'running', NULL, '2026-12-25 21:30:25.788942+00', NULL, '{}', 120, '{"cpu_shared": {"arms": {"1": "cpu_shared-tenants_1", "2": "cpu_shared-tenants_2"}, "mode": "cpu_shared", "unfit": {}}}', 'measured', NULL, NULL, '{"site": "example", "modes": ["cpu_shared"], "rounds": 1, "duration_s": 10, "concurrency": [1], "max_tenants": 2, "slo_ttft_ms": 200.0}');
INSERT INTO store.studies VALUES ('68dea021-072c-54e0-80e4-104887dd8eed', NULL, '{"arms": ["exclusive", "mig"], "modes": ["exclusive", "mig"], "rounds": 1}', 'succeeded', NULL, '2026-12-25 21:30:28.705784+00', '2026-12-25 21:30:28.705784+00', NULL, NULL, NULL, 'imported', 'own', NULL, NULL);
INSERT INTO store.study_slots VALUES ('00000000-0000-0000-0000-000000000001', 1, 1, 'cpu_quota', 'bench_cpu_quota', 'manual');
INSERT INTO store.study_slots VALUES ('00000000-0000-0000-0000-000000000005', 1, 1, 'cpu_shared-tenants_1', 'bench_cpu_shared', 'study_000000000000_cpu_shared-tenants_1_round1');
INSERT INTO store.tenant_points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', 0.5, 1, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', 0.5, 1, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', 0.5, 2, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', 0.5, 2, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', 0.5, 1, NULL, NULL, 20480, NULL, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', 20480, 50, 20480, 108, 4096, NULL, NULL, NULL, NULL, NULL, 'qwen3-4b');
INSERT INTO store.tenant_points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', 0.5, 1, NULL, NULL, 20480, NULL, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', 20480, 50, 20480, 108, 4096, NULL, NULL, NULL, NULL, NULL, 'qwen3-4b');
INSERT INTO store.tenant_points VALUES ('40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-1', 0.5, 1, '{0,1,2,3,4,5,6,7}', NULL, NULL, 8, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'bookkeeping', 'bookkeeping', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('40a25434-86ea-5381-ad04-e0a0e4ec12a7', 'tenant-2', 0.5, 1, '{0,1,2,3,4,5,6,7}', NULL, NULL, 8, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'bookkeeping', 'bookkeeping', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('c672e4d6-dcac-58ca-ba97-1cf88940aa30', 'tenant-1', 1, 1, '{0,1,2,3,4,5,6,7}', NULL, NULL, 8, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'bookkeeping', 'bookkeeping', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 3.2, 100, NULL, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-1', 0.5, NULL, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 3.2, 100, 0.5, 'smollm2-135m');
INSERT INTO store.tenant_points VALUES ('cd344825-008b-5353-9ab5-70bd4c10a193', 'tenant-2', 0.5, NULL, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 3.2, 100, 0.5, 'smollm2-135m');
INSERT INTO store.tenants VALUES ('00000000-0000-0000-0000-000000000003', 1, 'tenant-1', NULL, 'gpu0', 20480, 108, 4096);
INSERT INTO store.tenants VALUES ('00000000-0000-0000-0000-000000000003', 1, 'tenant-2', NULL, 'gpu0', 20480, 108, 4096);
ALTER TABLE ONLY store.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY store.artifacts
    ADD CONSTRAINT artifacts_pkey PRIMARY KEY (run_id, attempt, name);
ALTER TABLE ONLY store.attempts
    ADD CONSTRAINT attempts_pkey PRIMARY KEY (run_id, attempt);
ALTER TABLE ONLY store.audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (point_id, flag);
ALTER TABLE ONLY store.comparisons
    ADD CONSTRAINT comparisons_pkey PRIMARY KEY (study_id, scenario, arm, baseline, basis, load, figure);
ALTER TABLE ONLY store.device_samples
    ADD CONSTRAINT device_samples_pkey PRIMARY KEY (run_id, device, tenant, sampled_at);
ALTER TABLE ONLY store.estimates
    ADD CONSTRAINT estimates_pkey PRIMARY KEY (study_id, scenario, arm, load, figure);
ALTER TABLE ONLY store.evidence
    ADD CONSTRAINT evidence_pkey PRIMARY KEY (run_id, attempt, stage, tenant, check_name);
ALTER TABLE ONLY store.fault_neighbours
    ADD CONSTRAINT fault_neighbours_pkey PRIMARY KEY (trial_id, neighbour);
ALTER TABLE ONLY store.fault_trials
    ADD CONSTRAINT fault_trials_pkey PRIMARY KEY (trial_id);
ALTER TABLE ONLY store.frontier
    ADD CONSTRAINT frontier_pkey PRIMARY KEY (study_id, scenario, arm, load);
ALTER TABLE ONLY store.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (run_id, load, figure);
ALTER TABLE ONLY store.imported_rows
    ADD CONSTRAINT imported_rows_pkey PRIMARY KEY (subject_id, source, line);
ALTER TABLE ONLY store.imports
    ADD CONSTRAINT imports_pkey PRIMARY KEY (subject_id, source);
ALTER TABLE ONLY store.judged
    ADD CONSTRAINT judged_pkey PRIMARY KEY (subject_id);
ALTER TABLE ONLY store.points
    ADD CONSTRAINT points_pkey PRIMARY KEY (point_id);
ALTER TABLE ONLY store.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (run_id, request_id);
ALTER TABLE ONLY store.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY store.standings
    ADD CONSTRAINT standings_pkey PRIMARY KEY (study_id, scenario, arm);
ALTER TABLE ONLY store.studies
    ADD CONSTRAINT studies_pkey PRIMARY KEY (study_id);
ALTER TABLE ONLY store.study_slots
    ADD CONSTRAINT study_slots_dag_id_dag_run_id_key UNIQUE (dag_id, dag_run_id);
ALTER TABLE ONLY store.study_slots
    ADD CONSTRAINT study_slots_pkey PRIMARY KEY (study_id, "position");
ALTER TABLE ONLY store.tenant_points
    ADD CONSTRAINT tenant_points_pkey PRIMARY KEY (point_id, tenant);
ALTER TABLE ONLY store.tenants
    ADD CONSTRAINT tenants_pkey PRIMARY KEY (run_id, attempt, tenant);
CREATE UNIQUE INDEX fault_trials_one_current_per_case ON store.fault_trials USING btree (run_id, fault, victim, trial) WHERE (NOT superseded);
CREATE INDEX ix_store_audit_subject_id ON store.audit USING btree (subject_id);
CREATE INDEX ix_store_history_series ON store.history USING btree (series);
CREATE INDEX ix_store_history_subject_id ON store.history USING btree (subject_id);
CREATE INDEX ix_store_requests_point_id ON store.requests USING btree (point_id);
CREATE INDEX ix_store_runs_study_id ON store.runs USING btree (study_id);
CREATE UNIQUE INDEX points_one_current_per_level ON store.points USING btree (run_id, device, trial, load) WHERE (NOT superseded);
ALTER TABLE ONLY store.artifacts
    ADD CONSTRAINT artifacts_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
ALTER TABLE ONLY store.attempts
    ADD CONSTRAINT attempts_run_id_fkey FOREIGN KEY (run_id) REFERENCES store.runs(run_id);
ALTER TABLE ONLY store.evidence
    ADD CONSTRAINT evidence_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
ALTER TABLE ONLY store.fault_neighbours
    ADD CONSTRAINT fault_neighbours_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES store.fault_trials(trial_id);
ALTER TABLE ONLY store.fault_trials
    ADD CONSTRAINT fault_trials_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
ALTER TABLE ONLY store.imported_rows
    ADD CONSTRAINT imported_rows_subject_id_source_fkey FOREIGN KEY (subject_id, source) REFERENCES store.imports(subject_id, source);
ALTER TABLE ONLY store.points
    ADD CONSTRAINT points_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
ALTER TABLE ONLY store.runs
    ADD CONSTRAINT runs_study_id_fkey FOREIGN KEY (study_id) REFERENCES store.studies(study_id);
ALTER TABLE ONLY store.study_slots
    ADD CONSTRAINT study_slots_study_id_fkey FOREIGN KEY (study_id) REFERENCES store.studies(study_id);
ALTER TABLE ONLY store.tenant_points
    ADD CONSTRAINT tenant_points_point_id_fkey FOREIGN KEY (point_id) REFERENCES store.points(point_id);
ALTER TABLE ONLY store.tenants
    ADD CONSTRAINT tenants_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
