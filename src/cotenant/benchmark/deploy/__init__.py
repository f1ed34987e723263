"""Builds a run's pods from its plan, checks that a cluster can run them, and watches them.

`manifests` builds the pods, and `aiperf_config` configures the load generator. `preflight` checks a
site before anything starts, and `scheduling` chooses the load pod's node. `deployment` waits for
the running pods and talks to them.
"""
