"""Python trusts a .pyc whose source has the same size and the same time, to the second.

So a quick edit that keeps a file's size would be reloaded as the old code.
"""

import os
from importlib.machinery import SourceFileLoader


def distrust_older_bytecode() -> None:
    read = SourceFileLoader.get_data

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        if path.endswith(".pyc") and os.stat(path).st_mtime_ns < os.stat(loader.path).st_mtime_ns:
            raise OSError("older than its source")  # The import system then compiles it again.
        return read(loader, path)

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign,assignment]
