"""The commands that address a running cluster."""

import json
import os
import socket
import sys
from functools import partial
from typing import Any

from .._errors import ClusterError
from .._os import registry
from . import showing


def run_command(request: dict[str, Any], name: str | None, path: str | None, as_json: bool) -> int:
    """Returns the exit code. Only the result goes to standard output."""
    if path is None:
        entry = _find(name)
        path = entry.control
        print(f"Cluster: {entry}", file=sys.stderr)
    else:
        print(f"Cluster: at {path}", file=sys.stderr)
    if request["command"] == "top":
        from . import top

        top.run(partial(_ask, path, {"command": "status"}))
        return 0
    match _ask(path, request):
        case {"replies": replies, "errors": errors}:
            print(json.dumps(replies, indent=2))
            for worker, text in errors.items():
                print(f"aiocluster: Worker {worker}: {text}", file=sys.stderr)
            return 1 if errors else 0
        case dict(status):
            print(json.dumps(status, indent=2) if as_json else showing.table(status))
        case text:
            print(text)
    return 0


def _ask(path: str, request: dict[str, Any]) -> Any:
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            raise ClusterError(f"No cluster is running at {path}.") from None
        sock.sendall(json.dumps(request).encode() + b"\n")
        with sock.makefile("rb") as lines:
            for line in lines:
                match json.loads(line):
                    case {"progress": text}:
                        print(text, file=sys.stderr)
                    case {"error": text, "code": int(code)}:
                        error = ClusterError(text)
                        error.exit_code = code
                        raise error
                    case {"result": result}:
                        return result
    raise ClusterError("The cluster ended before it had answered.")


def _find(name: str | None) -> registry.Entry:
    """Never a guess: stopping the wrong service is worse than asking."""
    entries = list(registry.running())
    if name is not None:
        wanted, found = f"named {name!r}", [entry for entry in entries if entry.name == name]
    else:
        wanted, found = "from this directory", list(filter(_was_started_here, entries))
    if len(found) == 1:
        return found[0]
    lines = [f"{'More than one' if found else 'No'} cluster is running {wanted}."]
    if entries:
        lines[0] += " Choose one of this user's with --name or --control:"
        lines += [f"  {entry}: --control {entry.control}" for entry in entries]
    raise ClusterError("\n".join(lines))


def _was_started_here(entry: registry.Entry) -> bool:
    try:
        # A shell that entered a link before it was switched is still in the release beside it.
        if entry.directory == os.environ.get("PWD") and os.path.islink(entry.directory):
            return os.path.samefile(os.path.join(entry.directory, os.pardir), os.pardir)
        return os.path.samefile(entry.directory, os.curdir)
    except OSError:
        return False
