"""Tests how a stack picks its ports when other programs or other homes want the same ones."""

import socket

from cotenant.stack.processes import free_port, reserved_port


def test_a_port_that_another_home_is_about_to_open_is_passed_over():
    wanted = free_port()
    with reserved_port(wanted) as first, reserved_port(wanted) as second:
        assert first == wanted != second
        socket.create_server(("127.0.0.1", first)).close()
    with reserved_port(wanted) as again:
        assert again == wanted


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wanted = taken.getsockname()[1]
        with reserved_port(wanted) as port:
            assert port != wanted
