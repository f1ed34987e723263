"""Turns a mode and the given params into a `RunPlan`, without touching a cluster.

Start at `build.plan_run`. `settings` resolves the params, `shares` divides the device, `serving`
sizes each engine, and `tenants` fills in the templates for each tenant. `schedules` and
`rate_search` decide when requests are sent.
"""
