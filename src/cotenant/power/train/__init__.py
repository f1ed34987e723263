"""Train power models from a recording, without touching any service.

The stages follow Kepler's model server. `recording` turns raw readings into rows of `features`,
`isolation` subtracts idle power, and `training` fits each kind of model and chooses among them
(`outcome`). `model` is the stored form of a model.
"""
