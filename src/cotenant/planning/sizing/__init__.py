"""Finds how many devices a demand needs under each measured sharing configuration.

Start at `fleet.size_fleet`. It groups the `demand`, finds the measured `configurations`, draws a
`latency_curve` for each run, takes a `safe_load` from the rounds, and turns that into
`device_counts`. `gap_runs` suggests the runs that would measure what is missing.
"""
