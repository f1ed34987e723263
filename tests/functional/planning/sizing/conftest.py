"""Fixtures for the tests of `plan size`."""

import json

import pytest


@pytest.fixture
def size(cotenant):
    """Return a function that runs the command, and gives its rows by the name of their way."""

    def call(*arguments):
        code, out, err = cotenant("plan", "size", *arguments, "--format", "json")
        assert code == 0, err
        return {row["arm"]: row for row in json.loads(out)}

    return call
