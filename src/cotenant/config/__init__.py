"""The schemas of what users write (templates, sites, params), and the catalogue that finds them.

`templates`, `probe_templates`, `site` and `devices` define the files, `catalogue` loads them, and
`expressions` fills in their `{{ ... }}`. `params` defines what a DAG is triggered with, including
the `faults` to inject and the `levels` of load. `traces` reads request traces, and `quantities`
Kubernetes resource amounts. `identity` holds the ids of DAGs and runs. `secrets` redacts
credentials from a plan, and `job_plans` says what the lower layers need of any plan. Nothing here
reaches a cluster or a database.
"""
