"""Fixtures for the installation tests.

The tests install cotenant into new virtual environments, by the commands in the docs, and run the
installed program and not the checkout.
"""

import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def machine(request):
    """Yield a temporary folder that every user can enter, unlike pytest's temporary folders."""
    folder = Path(tempfile.mkdtemp(prefix="cotenant-install-"))
    folder.chmod(0o755)
    yield folder
    if not request.session.testsfailed:
        shutil.rmtree(folder)
