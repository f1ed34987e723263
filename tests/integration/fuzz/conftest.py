import pytest

from tests.support.fuzzing import Fuzzer


@pytest.fixture
def fuzz(request):
    return Fuzzer(*map(request.config.getoption, ("--fuzz-effort", "--fuzz-seed"))).cases
