"""Things that a test needs from outside: skipped where they are missing, but required in CI."""

import os
import shutil

import pytest


def missing(what):
    """End the test, since `what` (a program, a download) is not here."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def need_program(name):
    """The program's path."""
    return shutil.which(name) or missing(f"the program {name}")
