"""Makes a workload from a user's own Deployment, and says what it leaves out.

`objects` finds the container, `servers` and `shell` read its command, `pod_parts` keeps its
variables and volumes, and `workload` puts them together.
"""
