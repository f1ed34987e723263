"""The schemas of what users write (templates, sites, params), and the catalogue that finds them.

`templates`, `probe_templates` and `site` define the files, and `catalogue` loads them. `params`
defines what a DAG is triggered with. `secrets` redacts private values from a plan, and
`job_plans` says what the lower layers need of any plan. Nothing here reaches a cluster or a
database.
"""
