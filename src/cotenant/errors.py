"""Failures whose message is meant for the user, without a traceback."""


class CotenantError(Exception):
    """Something could not be done; the message says why."""


class InputError(CotenantError):
    """The user's input is at fault: a param, a template, a file or a query."""
