"""Power models from a user's own log or table, without a cluster.

`reading` turns the file into samples, `several_devices` refuses a log that mixes devices, and
`fitting` trains, tests and applies a model.
"""
