import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def machine(request):
    """A folder that every user can enter, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(prefix="cotenant-install-"))
    folder.chmod(0o755)
    yield folder
    if not request.session.testsfailed:
        shutil.rmtree(folder)
