"""Finds how many devices a demand needs under each measured sharing configuration.

Start at `fleet.size_fleet`. It groups the `demand`, finds the measured `configurations`, works out
the safe `capacity` of one replica, and turns that into `device_counts`. `summary_table` reads runs
that were measured elsewhere, and `rows` types the result.
"""
