"""Sends a run's load and stores its points, whether the servers are pods or run elsewhere.

`levels` measures one load level after another. For that, `batch` has the program `load_agent.py`
run one AIPerf for each tenant. `loops` says when a tenant's requests are sent, and `datasets` what
they hold.
"""
