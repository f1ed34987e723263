"""A flat copy of the pod programs, for tests that start them as processes."""

import tempfile
from pathlib import Path

from cotenant.kube.agents import write_programs

# The folder is removed when the interpreter exits.
_folder = tempfile.TemporaryDirectory(prefix="cotenant-programs-")
PROGRAMS = write_programs(Path(_folder.name))
