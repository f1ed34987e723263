"""The supervisor: a small process that runs one service, checks its health and restarts it.

`main` is the program, and `service` is what it needs to know of a service. `airflow`, `postgres`
and `node` hold the health checks. `recovery` restarts a supervisor that was itself killed.

Supervisors run on cores that may be under measurement, so they import as little as they can.
"""
