import os
import socket
from concurrent.futures import ThreadPoolExecutor

from cotenant.stack.node.isolation import start_relay


def answer_reversed(server: socket.socket) -> None:
    with server.accept()[0] as caller, caller.makefile("rb") as request:
        caller.sendall(request.read()[::-1])


def test_a_large_answer_arrives_after_the_caller_has_finished_sending() -> None:
    payload = os.urandom(20_000_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(answer_reversed, server)
        start_relay(listener, server.getsockname()[1])
        with socket.create_connection(listener.getsockname(), timeout=60) as caller:
            caller.sendall(payload)
            caller.shutdown(socket.SHUT_WR)
            with caller.makefile("rb") as answer:
                assert answer.read() == payload[::-1]


def test_the_caller_is_hung_up_on_when_nothing_listens_behind() -> None:
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as listener:
        deaf.bind(("127.0.0.1", 0))
        start_relay(listener, deaf.getsockname()[1])
        with socket.create_connection(listener.getsockname(), timeout=60) as caller:
            assert caller.recv(1) == b""
