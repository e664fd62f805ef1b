"""Python trusts a .pyc whose source has the same size and the same time, to the second.

So a quick edit that keeps a file's size would be reloaded as the old code. So would a copy from a
build that gives all of its files one time.
"""

import os
from importlib.machinery import SourceFileLoader


def distrust_older_bytecode(cluster_began_ns: int) -> None:
    read = SourceFileLoader.get_data

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        if path.endswith(".pyc"):
            source = os.stat(loader.path)
            # An old ctime says nothing: unpacking an image gives one to every file.
            copied = source.st_ctime_ns if source.st_ctime_ns > cluster_began_ns else 0
            if os.stat(path).st_mtime_ns < max(source.st_mtime_ns, copied):
                raise OSError("older than its source")  # The import system then compiles it again.
        return read(loader, path)

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign,assignment]
