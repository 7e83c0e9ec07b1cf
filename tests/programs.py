"""Programs that some tests need and pip cannot install."""

import os
import shutil

import pytest


def need(name):
    """The program's path. Without it the test skips, except in CI, where a skip would hide a missing install step."""
    path = shutil.which(name)
    if path:
        return path
    reason = f"needs the program {name}, which is not on PATH (.ci/run lists the Debian packages)"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
