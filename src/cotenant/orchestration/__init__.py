"""The only package that imports Airflow. `builders` is public, and the rest is internal.

`dags` has a module for each kind of DAG. `life_cycle` makes the tasks that they share, from
`pod_operator` and `sensors`. `stopping` and `resuming` handle interruptions, and `freezing` fixes a
job's inputs. `services` turns Airflow's settings into clients. `form` draws the trigger forms, and
`plugin` and `web` serve the reports.
"""
