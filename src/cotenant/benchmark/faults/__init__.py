"""Fault trials, which show whether one tenant's crash or greed harms the others on its device.

The tenant that misbehaves is the offender, and the other tenants are its neighbours. A neighbour on
the same device is a victim, and one on another device is a canary. `steps` runs the trials, `pods`
starts and replaces their pods, `verdicts` judges them, and `store` saves the results.
"""
