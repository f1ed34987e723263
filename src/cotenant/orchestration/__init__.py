"""The only package that imports Airflow. `builders` is public; the rest is internal."""
