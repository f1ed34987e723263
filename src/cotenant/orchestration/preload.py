"""Imported by a process that forks workers, so that no task imports while the device waits."""

from cotenant.orchestration import builders  # noqa: F401
from cotenant.orchestration.task_code import *  # noqa: F403
