"""Plans a study without touching any service. Start at `build.plan_study`.

`arms` and `grid` expand the params into configurations, `tenant_search` bisects over counts of
tenants, `estimate` predicts device time, and `next_step` steers the study's tasks.
"""
