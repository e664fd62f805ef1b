"""The commands that address a running cluster."""

import json
import os
import socket
import sys
from typing import Any

from .._errors import ClusterError
from .._os import registry

_COLUMNS = ("id", "pid", "generation", "state", "uptime", "connections", "requests", "memory")


def run_command(request: dict[str, Any], name: str | None, path: str | None, as_json: bool) -> int:
    """Returns the exit code. Only the result goes to standard output."""
    if path is None:
        entry = _find(name)
        path = entry.control
        print(f"Cluster: {entry}", file=sys.stderr)
    else:
        print(f"Cluster: at {path}", file=sys.stderr)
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
                        print(f"aiocluster: {text}", file=sys.stderr)
                        return code
                    case {"result": {"replies": replies, "errors": errors}}:
                        print(json.dumps(replies, indent=2))
                        for worker, text in errors.items():
                            print(f"aiocluster: Worker {worker}: {text}", file=sys.stderr)
                        return 1 if errors else 0
                    case {"result": dict(status)}:
                        print(json.dumps(status, indent=2) if as_json else _table(status))
                        return 0
                    case {"result": text}:
                        print(text)
                        return 0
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


def _table(status: dict[str, Any]) -> str:
    rows = [[name.upper() for name in _COLUMNS]]
    for worker in status["workers"]:
        shown = {
            "uptime": _duration(worker["uptime"]),
            "memory": f"{worker['memory'] / 2**20:.1f}M",
        }
        rows.append([str((worker | shown)[name]) for name in _COLUMNS])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if why := status["not_preloaded_because"]:
        lines.append(f"The app is not preloaded, because loading it leaves {why}.")
    where = ", ".join(status["addresses"]) or "the bus"
    state = f"Generation {status['generation']}" if status["generation"] else "Starting"
    return "\n".join([f"{state} on {where}", *lines])


def _duration(seconds: float) -> str:
    for unit, size, part, part_size in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // part_size:02.0f}{part}"
    return f"{seconds:.0f}s"
