"""The program of a fault trial's pods: an offender, a compute loop, or the watcher of servers."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cpu_work import CpuWork
from cuda_work import cuda_work
from offender import Offender
from pod_server import Action, Message, Outbox, serve
from victims import Exchange, ExchangeError, Victim, checked, completion


class Watch:
    """One trial after another. A caller may repeat itself, so each trial has a name."""

    def __init__(self, outbox: Outbox, loops: dict[str, Victim]) -> None:
        self._outbox, self._victims = outbox, dict(loops)
        self._lock = threading.Lock()
        self._trial: str | None = None

    def actions(self) -> dict[str, Action]:
        return {"begin": self.begin, "progress": self.progress, "finish": self.finish}

    def begin(self, request: Message) -> Message:
        with self._lock:
            if request["trial"] != self._trial:
                self._trial = request["trial"]
                if servers := request.get("servers"):
                    self.close()
                    self._victims = {name: _server(each) for name, each in servers.items()}
                for victim in self._victims.values():
                    victim.begin()
        return {}

    def progress(self, _: Message) -> Message:
        return {name: victim.progress() for name, victim in self._victims.items()}

    def finish(self, request: Message) -> Message:
        path = self._outbox.root / f"{self._trial}.json"
        with self._lock:
            if not path.exists():
                span = request["since_ns"], time.time_ns() + int(request["limit_s"] * 1e9)
                found = {
                    name: victim.finish(*span, name in request.get("may_recover", []))
                    for name, victim in self._victims.items()
                }
                path.write_text(json.dumps({"until_ns": time.time_ns(), "exchanges": found}))
        return self._outbox.describe(path)

    def close(self) -> None:
        for victim in self._victims.values():
            victim.close()


def _server(request: Message) -> Victim:
    return Victim(lambda: contextlib.nullcontext(completion(**request)))


@contextlib.contextmanager
def _loop_step(device_kind: str) -> Iterator[Exchange]:
    with cuda_work() if device_kind == "gpu" else contextlib.nullcontext(CpuWork()) as work:
        if not work.step():
            raise ExchangeError("its first result was wrong")
        yield checked(work.step)


def main(settings: Message) -> None:
    if settings.get("cores"):
        os.sched_setaffinity(0, settings["cores"])
    outbox = Outbox(Path(settings["folder"]))
    with contextlib.ExitStack() as on_exit:
        if settings["role"] == "offender":
            offender = Offender(settings)
            on_exit.callback(offender.stop, {})
            actions = offender.actions()
        else:
            loops = {}
            if settings["role"] == "loop":
                opener = partial(_loop_step, settings["device_kind"])
                loops[settings["name"]] = Victim(opener, settings["threads"])
            watch = Watch(outbox, loops)
            on_exit.callback(watch.close)
            actions = watch.actions()
        serve(settings["port"], outbox, actions)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
