"""The self-check's `__main__.py`, which checks Python's version and then starts the recorder.

Its syntax suits any Python, so that an old one prints a clear message.
"""

import importlib
import platform
import sys

OLDEST_PYTHON = (3, 10)

if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        sys.stderr.write(
            "error: the self-check needs Python 3.10 or later, and this is Python "
            + platform.python_version()
            + ". Run it with a newer one, such as: python3.12 "
            + sys.argv[0]
            + "\n"
        )
        sys.exit(2)
    sys.exit(importlib.import_module("recorder.main").main())
