-- A dump of a warehouse at migration 0002, with its views and two made-up runs, one of them unfinished.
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
CREATE TABLE store.points (
    point_id uuid NOT NULL,
    run_id uuid NOT NULL,
    attempt integer NOT NULL,
    device text NOT NULL,
    trial integer NOT NULL,
    concurrency integer NOT NULL,
    superseded boolean DEFAULT false NOT NULL,
    digest text NOT NULL,
    flags jsonb NOT NULL,
    window_start_ns bigint,
    window_end_ns bigint,
    start_spread_ms double precision,
    edge_error_pct double precision,
    requests integer NOT NULL,
    failed_requests integer NOT NULL,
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
    joules_per_token double precision
);
CREATE TABLE store.runs (
    run_id uuid NOT NULL,
    study_id uuid,
    round integer,
    arm text NOT NULL,
    dag_id text NOT NULL,
    dag_run_id text NOT NULL,
    attempt integer NOT NULL,
    mode text NOT NULL,
    origin text NOT NULL,
    device_kind text NOT NULL,
    site text NOT NULL,
    node text NOT NULL,
    device text NOT NULL,
    model text NOT NULL,
    model_revision text,
    engine text NOT NULL,
    prefix_caching boolean NOT NULL,
    load_shares_device boolean NOT NULL,
    tenants integer NOT NULL,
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
    CONSTRAINT runs_status CHECK ((status = ANY (ARRAY['running'::text, 'succeeded'::text, 'failed'::text])))
);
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
    (a.verified AND (t.flags = '{}'::jsonb)) AS rankable,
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
    a.clock_offset_ms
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
    t.deviations
   FROM (store.runs t
     JOIN store.attempts a USING (run_id, attempt));
CREATE TABLE store.studies (
    study_id uuid NOT NULL,
    dag_run_id text NOT NULL,
    settings jsonb NOT NULL,
    status text NOT NULL,
    failure text,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    ended_at timestamp with time zone,
    skipped_arms jsonb,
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
    COALESCE(skipped_arms, '{}'::jsonb) AS skipped_arms
   FROM store.studies t;
CREATE TABLE store.tenant_points (
    point_id uuid NOT NULL,
    tenant text NOT NULL,
    share double precision NOT NULL,
    concurrency integer NOT NULL,
    granted_cores integer[],
    cpu_limit_cores double precision,
    memory_limit_mib integer,
    threads integer,
    requests integer NOT NULL,
    failed_requests integer NOT NULL,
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
    prefix_cache_query_tokens bigint
);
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
    t.prefix_cache_query_tokens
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
INSERT INTO store.alembic_version VALUES ('0002');
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000002', 1, true, '{}', '{"f": "1"}', NULL, '2026-12-25 14:35:53.515143+00', '2026-12-25 14:35:53.85736+00', NULL, NULL, NULL);
INSERT INTO store.attempts VALUES ('00000000-0000-0000-0000-000000000003', 1, false, '{}', '{"f": "1"}', NULL, '2026-12-25 14:35:54.075181+00', NULL, NULL, NULL, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000002', 'cpu', '', '2027-01-15 08:00:03+00', 1, 90, 0.25, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000002', 'cpu', 'tenant-1', '2027-01-15 08:00:03+00', 1, NULL, NULL, 1.5, NULL, '{"memory_used_mib": "gone"}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:00+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 0, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:02+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 600, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:04+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 1200, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:06+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 1800, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:08+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 2400, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.device_samples VALUES ('00000000-0000-0000-0000-000000000003', 'gpu0', '', '2027-01-15 08:00:10+00', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 300, 3000, NULL, NULL, NULL, 4, NULL);
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000002', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 14:35:53.599188+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000002', 1, 'after', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 14:35:53.823535+00');
INSERT INTO store.evidence VALUES ('00000000-0000-0000-0000-000000000003', 1, 'before', 'tenant-1', 'cores', 'holds', 'expected', 'observed', 'raw', '2026-12-25 14:35:54.220222+00');
INSERT INTO store.points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', '00000000-0000-0000-0000-000000000002', 1, 'cpu', 1, 2, false, '12b7610d935081e170e505f290b51c3085c761ae3c9279684fb2fdea529efca0', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', '00000000-0000-0000-0000-000000000002', 1, 'cpu', 1, 4, false, '41fde3a211d0bfd3e3991afb346f919beafe4fc05f4492f3862d6cc1592f7f1b', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', '00000000-0000-0000-0000-000000000003', 1, 'gpu0', 1, 2, false, 'c79d95fb9bb1cb640c4b69da019c891221e57f474f5def4912bd1fbfb5fdc5cc', '{}', 1800000000000000000, 1800000010000000000, 0, 0, 4, 0, 40, 64, NULL, 64, 6.4, 6.4, 15.058823529411764, 100, 100, 10, 10, 250, 250, 'GPU-00000000-0000-0000-0000-000000000000', 'counter', 3000, 100, 300, 46.875);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '1801888d-f63c-4fdc-8f23-76ae7713e1fb', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'b9fc5187-8f0e-4c18-9b6a-22bfca88872a', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '03f71cd1-ea90-4b9f-90c0-0d1adeafadee', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '67ed5c09-fbfe-40c0-8946-6e826e7c12bd', 1, '14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'cc720aa6-e699-4b47-b959-9da2f30d6e52', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', 'da80b6b1-db2d-4dda-a369-d28b356b5d0b', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '474a3e2e-a7bb-488b-b86f-d346285841a6', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000002', '0524f41e-b491-4422-9f66-f1bbce7141a6', 1, '3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', '3dd7a113-ee36-47d7-8917-7aa79ab90868', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', '9a2aa68a-98ad-41a0-b202-ce92cd213af1', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', '3412287b-d604-40c5-9b99-68748d11f4be', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', false, 1800000000000000000, 1800000000250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.requests VALUES ('00000000-0000-0000-0000-000000000003', 'f73c92c5-95f4-4214-a247-955a025b8c51', 1, 'd5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', false, 1800000004000000000, 1800000004250000000, NULL, NULL, 100, 10, 250, '{10,10,10,10,10,10,10,10,10,10,10,10,10,10,10}', 10, 16, NULL);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000002', '00000000-0000-0000-0000-000000000001', 1, 'cpu_quota', 'bench_cpu_quota', 'manual', 1, 'cpu_quota', 'measured', 'cpu', 'example', 'example-node', 'cpu', 'smollm2-135m', '12fd25f77366fa6b3b4b768ec3050bf629380bac', 'llamacpp', false, false, 2, 8, 2, '{"seed": 42, "site": "example", "model": "smollm2-135m", "share": "equal", "suite": "quick", "engine": "llamacpp", "trials": 1, "tenants": 2, "duration_s": 15, "concurrency": [2, 4], "input_tokens": 16, "output_tokens": 16}', 'succeeded', NULL, '2026-12-25 14:35:53.515143+00', '2026-12-25 14:35:53.85736+00', NULL, NULL, NULL);
INSERT INTO store.runs VALUES ('00000000-0000-0000-0000-000000000003', NULL, NULL, 'hami', 'bench_hami', 'manual', 1, 'hami', 'measured', 'gpu', 'example-gpu', 'example-gpu-node', 'gpu0', 'qwen3-4b', '1cfa9a7208912126459214e8b04321603b3df60c', 'vllm', false, false, 2, NULL, 1, '{"gpus": 1, "seed": 42, "site": "example-gpu", "model": "qwen3-4b", "share": "equal", "suite": "default", "engine": "vllm", "trials": 1, "tenants": 2, "execution": "graph", "core_limit": true, "duration_s": 60, "memory_use": 0.85, "concurrency": [2], "input_tokens": 2048, "output_tokens": 256}', 'running', NULL, '2026-12-25 14:35:54.075181+00', NULL, 1, 'graph', NULL);
INSERT INTO store.studies VALUES ('00000000-0000-0000-0000-000000000001', 'study', '{"modes": ["cpu_quota"], "rounds": 1}', 'succeeded', NULL, '2026-12-25 14:35:53.380332+00', '2026-12-25 14:35:53.896314+00', '{}');
INSERT INTO store.study_slots VALUES ('00000000-0000-0000-0000-000000000001', 1, 1, 'cpu_quota', 'bench_cpu_quota', 'manual');
INSERT INTO store.tenant_points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-1', 0.5, 1, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.tenant_points VALUES ('14ac4ce3-9fa3-5a88-965f-b215387af192', 'tenant-2', 0.5, 1, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.tenant_points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-1', 0.5, 2, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.tenant_points VALUES ('3ba1871c-952c-581d-8494-c8b83c59e314', 'tenant-2', 0.5, 2, '{0,1,2,3,4,5,6,7}', 4, 8192, 4, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store.tenant_points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-1', 0.5, 1, NULL, NULL, 20480, NULL, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', 20480, 50, 20480, 108, 4096, NULL, NULL);
INSERT INTO store.tenant_points VALUES ('d5a82aa9-acd0-562e-81a0-d3443568ca9e', 'tenant-2', 0.5, 1, NULL, NULL, 20480, NULL, 2, 0, 20, 32, NULL, 32, 3.2, 3.2, 7.529411764705882, 100, 100, 10, 10, 250, 250, 'ceiling', 'ceiling', 20480, 50, 20480, 108, 4096, NULL, NULL);
INSERT INTO store.tenants VALUES ('00000000-0000-0000-0000-000000000003', 1, 'tenant-1', NULL, 'gpu0', 20480, 108, 4096);
INSERT INTO store.tenants VALUES ('00000000-0000-0000-0000-000000000003', 1, 'tenant-2', NULL, 'gpu0', 20480, 108, 4096);
ALTER TABLE ONLY store.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY store.artifacts
    ADD CONSTRAINT artifacts_pkey PRIMARY KEY (run_id, attempt, name);
ALTER TABLE ONLY store.attempts
    ADD CONSTRAINT attempts_pkey PRIMARY KEY (run_id, attempt);
ALTER TABLE ONLY store.device_samples
    ADD CONSTRAINT device_samples_pkey PRIMARY KEY (run_id, device, tenant, sampled_at);
ALTER TABLE ONLY store.evidence
    ADD CONSTRAINT evidence_pkey PRIMARY KEY (run_id, attempt, stage, tenant, check_name);
ALTER TABLE ONLY store.points
    ADD CONSTRAINT points_pkey PRIMARY KEY (point_id);
ALTER TABLE ONLY store.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (run_id, request_id);
ALTER TABLE ONLY store.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (run_id);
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
CREATE INDEX ix_store_requests_point_id ON store.requests USING btree (point_id);
CREATE INDEX ix_store_runs_study_id ON store.runs USING btree (study_id);
CREATE UNIQUE INDEX points_one_current_per_level ON store.points USING btree (run_id, device, trial, concurrency) WHERE (NOT superseded);
ALTER TABLE ONLY store.artifacts
    ADD CONSTRAINT artifacts_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
ALTER TABLE ONLY store.attempts
    ADD CONSTRAINT attempts_run_id_fkey FOREIGN KEY (run_id) REFERENCES store.runs(run_id);
ALTER TABLE ONLY store.evidence
    ADD CONSTRAINT evidence_run_id_attempt_fkey FOREIGN KEY (run_id, attempt) REFERENCES store.attempts(run_id, attempt);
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
