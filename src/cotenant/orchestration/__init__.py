"""The only package that imports Airflow. `builders` is public, and the rest is internal.

`dags` has a module for each kind of DAG. `life_cycle` makes the tasks that they share, from
`pod_operator` and `sensors`, and `run_mode` starts a study's runs. `stopping` and `resuming` handle
interruptions, and `freezing` fixes a job's inputs. `services` and `site_connections` turn Airflow's
settings into clients. `form` draws the trigger forms, and `plugin` and `web` serve the reports.
"""
