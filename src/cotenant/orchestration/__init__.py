"""The only package that imports Airflow. `builders` is public, and the rest is internal.

`dags` has a module for each kind of DAG, and `dag_defaults` their common settings. `life_cycle`
makes the tasks that they share, from `pod_operator` and `sensors`, and `task_context` reads
Airflow's context for them. `stop_listener` records a stop by hand, `stopping` interrupts the task,
and `resuming` restarts a run that was cut off. `freezing` stores a job's inputs when it starts, and
`modes` decides which sharing modes get a DAG. `services` turns Airflow's settings into clients.
`form` draws the trigger forms, `plugin` and `web` serve the reports, and `preload` makes tasks
start faster.
"""
