"""Following a pod's log across reconnections and rotations."""

import pytest

from cotenant.probes.execution import LogStream


def stamped(*numbers, stamp=None):
    return b"".join(
        f"2027-01-15T12:00:{stamp or number:02}.000000123Z line {number}\n".encode()
        for number in numbers
    )


def follow(*readings, **options):
    """Read a log to its end. Each reading is one connection's bytes, or its chunks and an error."""
    left = list(readings)

    def attach():
        reading = left.pop(0)
        for chunk in reading if isinstance(reading, list) else [reading]:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    stream = LogStream(attach, lambda: len(left) == 1, pause_s=0, **options)
    assert stream.has_ended(30)
    return stream


def shown(lines):
    return "".join("!" * line.after_gap + line.text.removeprefix("line ").strip() for line in lines)


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([stamped(1, 2), stamped(1, 2, 3), stamped(1, 2, 3)], "123"),
        ([[stamped(1, 2)[:-4], OSError("reset")], stamped(1, 2, 3)], "123"),
        ([[bytes([each]) for each in stamped(1, 2)]], "12"),
        ([stamped(1, 2), stamped(5, 6)], "12!56"),
        ([stamped(1, 2), b"", b"unable to retrieve container logs\n"], "12"),
        ([stamped(1, 2, stamp=9), stamped(1, 2, 3, stamp=9)], "123"),
        ([stamped(1, 2)[:-1]], "12"),
    ],
    ids=["again", "reset", "bytewise", "rotated", "removed", "one time", "no last newline"],
)
def test_each_line_arrives_once_and_a_gap_is_marked(readings, expected):
    assert shown(follow(*readings).take()) == expected


def test_another_task_resumes_from_the_cursor():
    cursor = follow(stamped(1, 2)).take()[-1].cursor
    assert shown(follow(stamped(1, 2, 3), cursor=cursor).take()) == "3"


def test_a_log_past_the_limit_is_read_no_further():
    stream = follow(stamped(1, 2, 3), stamped(1, 2, 3), room_bytes=15)
    assert (shown(stream.take()), stream.is_too_long, stream.take()) == ("12", True, [])


def test_bytes_that_postgres_would_refuse_are_replaced():
    [line] = follow(b"2027-01-15T12:00:01+01:00 a\0\xff\n").take()
    assert line.text == "a\ufffd\ufffd\n"
