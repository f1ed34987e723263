"""The checks behind `discover`, which writes a node's site file, and `doctor`.

`discovery` describes a node, `local_doctor` checks this machine, and `site_doctor` checks a site.
"""
