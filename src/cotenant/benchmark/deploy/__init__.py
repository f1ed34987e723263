"""Builds a run's pods from its plan, checks that a cluster can run them, and watches them.

`manifests` builds the tenants' pods, and `agent_pods` the collector, the load pod and the MPS
daemon. `aiperf_config` configures the load generator. `preflight`, `engine_checks` and `scheduling`
check a site before anything starts. `deployment` waits for the running pods and talks to them.
"""
