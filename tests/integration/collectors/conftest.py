import ctypes

import pynvml
import pytest

from tests.gpu import nvml_stub
from tests.gpu.nvml_stub import NvmlStub


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    """Point this process's pynvml at a stand-in NVML library."""
    stub = NvmlStub(tmp_path_factory.mktemp("nvml"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(nvml_stub.STATE_VARIABLE, stub.env[nvml_stub.STATE_VARIABLE])
        patch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(stub.folder / "lib/libnvidia-ml.so.1")))
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        yield stub
