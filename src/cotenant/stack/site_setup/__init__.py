"""The checks behind `discover`, which writes a node's site file, and `doctor`.

`local_doctor` checks this machine, `site_doctor` checks a site, and `site_trials` starts its trial
pods.
"""
