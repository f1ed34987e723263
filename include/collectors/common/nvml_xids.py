"""The driver's reports of faults on a GPU, which it calls XIDs."""

import pynvml
from nvml_library import Handle, ask, failed_with
from sources import Missing

# A storm of faults must not hold up the sample. The rest wait for the next one.
_MOST_AT_ONCE = 32


class XidWatch:
    """Sees only the faults after its creation. `blind` says why it may be missing some."""

    def __init__(self, gpu: Handle) -> None:
        self._events = ask(pynvml.nvmlEventSetCreate)
        self.blind: Missing | None = (
            self._events
            if isinstance(self._events, Missing)
            else ask(
                pynvml.nvmlDeviceRegisterEvents,
                gpu,
                pynvml.nvmlEventTypeXidCriticalError,
                self._events,
            )
        )
        self._registered = self.blind is None

    def take(self) -> list[int]:
        xids: list[int] = []
        while self._registered and len(xids) < _MOST_AT_ONCE:
            event = ask(pynvml.nvmlEventSetWait_v2, self._events, 0)
            if isinstance(event, Missing):
                self.blind = None if failed_with(event, pynvml.NVML_ERROR_TIMEOUT) else event
                break
            xids.append(event.eventData)
        return xids
