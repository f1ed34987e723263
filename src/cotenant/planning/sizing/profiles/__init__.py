"""Works out the replicas that the packer chooses among, from profiles of each service alone.

Start at `candidates.find_replicas`. It takes the `card_types` with their `card_shares`, finds the
`stored` profiles, predicts other shares with the `share_model`, and lists the `needed_runs`.
`table` reads profiles that were measured elsewhere.
"""
