"""The process that commits a fault. It reports as it goes, since it may not live to the end.

It gets ready, waits for a line on its input, and stops a lasting fault when that input closes.
"""

import contextlib
import json
import os
import select
import sys
from collections.abc import Iterator
from typing import NoReturn

from cpu_work import CpuWork, cap_memory
from cuda_driver import CudaError
from cuda_work import CudaWork, cuda_work
from pod_server import Message


@contextlib.contextmanager
def _work(settings: Message) -> Iterator[CpuWork | CudaWork]:
    if settings["device_kind"] == "gpu":
        with cuda_work() as work:
            yield work
    else:
        cap_memory(settings["cap_mib"])
        yield CpuWork(settings["cap_mib"], settings["hog_threads"])


def _offend(settings: Message) -> Iterator[Message]:
    """Check the device, commit the fault when a line arrives on stdin, and yield its progress."""
    with _work(settings) as work:
        fault = work.faults()[settings["fault"]]
        if not work.step():
            raise RuntimeError("the device gave a wrong result before any fault")
        yield {"armed": True}
        if not sys.stdin.readline():
            return
        with contextlib.closing(fault()) as fault_facts:
            for facts in fault_facts:
                yield facts
                if select.select([sys.stdin], [], [], 0)[0]:
                    return


def main(settings: Message, reports: int) -> NoReturn:
    def report(facts: Message) -> None:
        os.write(reports, json.dumps(facts).encode() + b"\n")

    status = 1
    try:
        for facts in _offend(settings):
            report(facts)
        status = 0
    except CudaError as error:
        report({"error": str(error), "error_code": error.code})
    except OSError as error:
        report({"error": str(error), "error_code": error.errno})
    except (MemoryError, RuntimeError) as error:
        report({"error": repr(error)})
    # Exit at once, without waiting for a hog's threads.
    os._exit(status)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
