"""Times memory copies to, from and within GPU 0, and prints each median speed as JSON.

Usage: probe_gpu_copies.py COPIES SIZE_MIB...
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Iterator

from cuda_driver import MIB, Cuda, CudaError


def measure(cuda: Cuda, copies: int, sizes_mib: list[int]) -> Iterator[dict[str, object]]:
    """Yield the median GB/s of copies to, from and within the GPU, at each size.

    The buffers are freed only when the context is released.
    """
    largest = max(sizes_mib)
    device, other = (ctypes.c_uint64(cuda.allocate(largest)) for _ in range(2))
    pinned = ctypes.c_void_p()
    cuda.call("cuMemAllocHost_v2", ctypes.byref(pinned), ctypes.c_size_t(largest * MIB))
    pageable = ctypes.create_string_buffer(largest * MIB)
    # Untouched pages would all be the kernel's one page of zeros, which never leaves the cache.
    ctypes.memset(pageable, 1, len(pageable))
    kinds = {
        "pinned_to_device": ("cuMemcpyHtoD_v2", device, pinned),
        "pageable_to_device": ("cuMemcpyHtoD_v2", device, pageable),
        "device_to_pinned": ("cuMemcpyDtoH_v2", pinned, device),
        "device_to_device": ("cuMemcpyDtoD_v2", other, device),
    }
    for kind, call in kinds.items():
        for size_mib in sizes_mib:
            # The first copy warms up.
            times = [_copy_s(cuda, *call, size_mib) for _ in range(copies + 1)][1:]
            speed = size_mib * MIB / statistics.median(times) / 1e9
            yield {"copy": kind, "size_mib": size_mib, "median_gb_per_s": speed}


def _copy_s(cuda: Cuda, function: str, target: object, source: object, size_mib: int) -> float:
    began = time.perf_counter()
    cuda.call(function, target, source, ctypes.c_size_t(size_mib * MIB))
    # A copy within the device, or from pageable memory, returns before it is done.
    cuda.call("cuCtxSynchronize")
    return time.perf_counter() - began


def main() -> None:
    copies, *sizes_mib = map(int, sys.argv[1:])
    try:
        cuda = Cuda()
        with cuda.context():
            for result in measure(cuda, copies, sizes_mib):
                print(json.dumps({"gpu": cuda.physical_uuid(), **result}))
    except OSError as error:
        sys.exit(f"This pod has no NVIDIA driver: {error}")
    except CudaError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
