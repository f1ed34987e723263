"""cotenant's Airflow plugin."""

from airflow.plugins_manager import AirflowPlugin

# Workers are forked from a process that has loaded the plugins. With this import done there, a
# task starts at once instead of importing the pod operator while the device waits.
import cotenant.orchestration.builders  # noqa: F401


class CotenantPlugin(AirflowPlugin):
    name = "cotenant"
