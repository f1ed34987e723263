"""Train power models from a recording, without touching any service.

The stages follow Kepler's model server. `extraction` turns a `recording` into rows of `features`,
`isolation` subtracts idle power, and `training` fits each of the `trainers` and chooses among them
(`outcome`). `model` and `regressors` are the stored form of a model.
"""
