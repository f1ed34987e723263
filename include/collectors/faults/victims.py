"""Keeps a neighbour of the offender at work, and records every exchange with it."""

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from urllib.parse import urlsplit

from cuda_driver import CudaError
from pod_server import Message

CORRECT = "correct"
# After a failure, so that a dead neighbour is not asked thousands of times.
_PAUSE_S = 0.1
_PROMPT = "Count to twenty."

# Calls its argument whenever a piece of the answer arrives, and returns the answer.
Exchange = Callable[[Callable[[], None]], str]
Opener = Callable[[], contextlib.AbstractContextManager[Exchange]]


class ExchangeError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Victim:
    """Each of its threads has one exchange in flight, from `begin` until `finish`."""

    def __init__(self, opener: Opener, threads: int = 1) -> None:
        self._changed = threading.Condition()
        self._records: list[Message] = []
        self._state = "resting"
        self._threads = [
            threading.Thread(target=self._work, args=(opener,), daemon=True) for _ in range(threads)
        ]
        self._problem: str | None = None
        self._is_ready = False
        for thread in self._threads:
            thread.start()

    def begin(self) -> None:
        with self._changed:
            if self._state == "resting":
                self._records, self._state = [], "working"
                self._changed.notify_all()

    def progress(self) -> Message:
        with self._changed:
            errors = [each["error"] for each in self._records if each.get("error")]
            ended = sum("end_ns" in each for each in self._records)
        problem = self._problem or next(iter(errors), None)
        return {"ready": self._is_ready, "completed": ended - len(errors), "problem": problem}

    def finish(self, since_ns: int, deadline_ns: int, may_recover: bool) -> list[Message]:
        """Goes on until an exchange that started after `since_ns` succeeds, or none will."""
        last_word = "output" if may_recover else "end_ns"

        def is_settled() -> bool:
            return any(each["start_ns"] >= since_ns and last_word in each for each in self._records)

        while self._state == "working" and time.time_ns() < deadline_ns and not is_settled():
            time.sleep(0.05)
        with self._changed:
            self._state = "resting"
            return [dict(each, ticks_ns=list(each["ticks_ns"])) for each in self._records]

    def close(self) -> None:
        """Waits for the work in flight: under MPS, leaving without would be a fault."""
        with self._changed:
            self._state = "closed"
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(10)

    def _work(self, opener: Opener) -> None:
        try:
            with opener() as exchange:
                self._is_ready = True
                while record := self._next_record():
                    self._run(exchange, record)
        except (CudaError, ExchangeError, OSError) as error:
            self._problem = str(error)

    def _next_record(self) -> Message | None:
        with self._changed:
            self._changed.wait_for(lambda: self._state != "resting")
            if self._state == "closed":
                return None
            self._records.append({"start_ns": time.time_ns(), "ticks_ns": []})
            return self._records[-1]

    def _run(self, exchange: Exchange, record: Message) -> None:
        outcome: Message
        try:
            outcome = {"output": exchange(lambda: record["ticks_ns"].append(time.time_ns()))}
        except (CudaError, ExchangeError) as error:
            outcome = {"error": str(error), "error_code": error.code}
        with self._changed:
            record |= outcome | {"end_ns": time.time_ns()}
        if "error" in outcome:
            time.sleep(_PAUSE_S)


def checked(step: Callable[[], bool]) -> Exchange:
    def exchange(tick: Callable[[], None]) -> str:
        is_right = step()
        tick()
        return CORRECT if is_right else "wrong"

    return exchange


def completion(
    url: str, model: str, tokens: int, limit_s: float, extra: Message | None = None
) -> Exchange:
    """Always the same greedy request, so that a sound server always gives the same text."""
    request = {
        **(extra or {}),
        "model": model,
        "messages": [{"role": "user", "content": _PROMPT}],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        # Without it, vLLM streams end-of-turn tokens as chunks without text.
        "min_tokens": tokens,
        "stream": True,
    }

    def exchange(tick: Callable[[], None]) -> str:
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=limit_s)
        headers = {"Content-Type": "application/json"}
        try:
            connection.request("POST", "/v1/chat/completions", json.dumps(request), headers)
            return "".join(_pieces(connection.getresponse(), tick))
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            raise ExchangeError(repr(error)) from None
        finally:
            connection.close()

    return exchange


def _pieces(response: http.client.HTTPResponse, tick: Callable[[], None]) -> Iterator[str]:
    if response.status != HTTPStatus.OK:
        text = response.read(200).decode(errors="replace")
        raise ExchangeError(f"HTTP {response.status}: {text}", response.status)
    has_text = False
    for line in response:
        field, _, data = line.strip().partition(b":")
        if field != b"data":
            continue
        if data.strip() == b"[DONE]":
            if has_text:
                return
            raise ExchangeError("the reply held no tokens")
        event = json.loads(data)
        if error := event.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            raise ExchangeError(str(error)[:200], code if isinstance(code, int) else None)
        for delta in (choice["delta"] for choice in event["choices"]):
            if (
                text := delta.get("content")
                or delta.get("reasoning_content")
                or delta.get("reasoning")
            ):
                has_text = True
                tick()
                yield text
    raise ExchangeError("the reply broke off")
