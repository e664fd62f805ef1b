"""Fetch aiohttp's source distribution, and run its server tests against our engine."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import aiohttp

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / ".cache"
SUITES = [
    "test_web_functional.py",
    "test_web_websocket_functional.py",
    "test_web_sendfile_functional.py",
    "test_web_middleware.py",
    "test_web_urldispatcher.py",
]


def fetch_tests():
    name = f"aiohttp-{aiohttp.__version__}"
    tests = CACHE / name / "tests"
    if not tests.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary=aiohttp", f"--dest={CACHE}"]
        wanted = f"aiohttp=={aiohttp.__version__}"
        subprocess.run([sys.executable, "-m", "pip", *download, wanted], check=True)
        with tarfile.open(CACHE / f"{name}.tar.gz") as archive:
            # Not its package, which would shadow the one that is installed.
            members = [
                m for m in archive if m.name.startswith((f"{name}/tests/", f"{name}/README"))
            ]
            archive.extractall(CACHE, members, filter="data")
    return tests


if __name__ == "__main__":
    tests = fetch_tests()
    pytest = [sys.executable, "-m", "pytest", "-q", "-c", HERE / "pytest.ini", "--rootdir", tests]
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    sys.exit(
        subprocess.run([*pytest, *SUITES, *sys.argv[1:]], cwd=tests, env=environment).returncode
    )
