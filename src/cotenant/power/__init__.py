"""Power models: record a device under stress, train models of its power, and split energy.

- `params` and `plan` describe a run of the DAG `power_model`.
- `record` runs the stresses on a node and reads the meters.
- `steps` and `train` turn a recording into models; `logs` does so for a user's own table.
- `attribution` uses a model to split a benchmark's energy among its tenants.
- `store`, `publish` and `report` save, upload and show the results.

As in Kepler, an AbsPower model predicts the whole power, and a DynPower model the part above idle.
"""
