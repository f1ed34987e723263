"""The commands, which read options, call a feature and print its result.

`main` lists every command with its module. `stack` starts and stops the services, `running` starts
and stops runs, and `sites` and `selftest` check clusters and GPUs. `modes` and `probes` show what
can be run. `reporting`, `sql` and `analyze` show results, and `exchange` and `backup` move them.
`plan` runs the simulators, and `power` trains power models. `options` and `warehouse_access` hold
what the commands share.
"""
