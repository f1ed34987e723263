import pytest

from tests.support.fuzzing import Fuzzer


@pytest.fixture
def fuzz(request):
    """Return `fuzz(count, attempt)`, which calls `attempt` with seeded random generators."""
    return Fuzzer(*map(request.config.getoption, ("--fuzz-effort", "--fuzz-seed"))).cases
