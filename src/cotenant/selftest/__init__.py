"""The self-check: one file that tests a GPU machine against what cotenant assumes of GPUs.

`archive` builds the file, and `recorder` is the part that runs on the machine. `result` reads what
it recorded, and `judging` gives a verdict on each assumption. The checks are in `card_checks` (the
GPU's facts), `load_checks` (its sensors under load) and `sharing_checks` (two tenants on it), and
`assumptions` holds their common types and helpers.
"""
