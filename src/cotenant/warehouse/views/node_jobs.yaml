# Power runs and probe jobs, which hold a node but measure no sharing mode.
views:
  node_jobs:
    grain: "One row per DAG run of power_model or node_probe. Key: job_id."
    from: store.node_jobs t
    computed:
      origin: "'measured'::text"
    columns:
      job_id: The job.
      kind: power or probe.
      origin: Always measured. What a power model predicts is an estimate.
      device_kind: The site's kind of device, gpu or cpu. A CPU result says nothing about a GPU.
      status: "running, succeeded, failed or stopped (by a person)."
      failure: Why it failed, or what it had finished when it was stopped.
      attempt: Its latest attempt, from 1. Resuming or clearing the DAG run starts another.
      site: Where it ran.
      node: The site's node.
      settings: Its params, as they were resolved.
      dag_id: The DAG.
      dag_run_id: Airflow's id of the DAG run.
      started_at: When its first attempt began.
      released_at: When its latest attempt gave the node back.
      ended_at: When it ended.

  node_job_files:
    grain: "One row per manifest, log or observation of a job. Key: job_id, attempt, name."
    from: store.node_job_files t
    columns:
      job_id: The job. Joins to node_jobs.
      attempt: The attempt of the job that produced it, from 1.
      name: The file's name, such as manifests/collector.json.
      kind: "plan, manifest, observation or log."
      sha256: The SHA-256 of the content in UTF-8.
      content: The file's text. Only the last 8 MiB of a larger file are kept.
      stored_at: When it was stored.
