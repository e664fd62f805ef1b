import os
import shutil

import pytest


def require(program):
    """Skip the test without it. CI installs it, and allows no such skip."""
    if not shutil.which(program):
        give_up = pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip
        give_up(f"{program} is not installed.")
