"""Where things live on disk."""

import os
from pathlib import Path

import platformdirs


def home_dir() -> Path:
    """State: databases, credentials, raw files and the user's own templates."""
    chosen = os.environ.get("COTENANT_HOME")
    return (
        Path(chosen).expanduser() if chosen else platformdirs.user_data_path("cotenant")
    ).resolve()


def cache_dir() -> Path:
    """Downloads, which every home of this user shares."""
    return platformdirs.user_cache_path("cotenant").resolve()


def bundled_dir() -> Path:
    """The folder that holds `dags/`, `plugins/` and `include/`, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "_bundled"
    return in_wheel if in_wheel.is_dir() else package.parents[1]
