"""A cluster's status, as text."""

from typing import Any

_COLUMNS = ("id", "pid", "generation", "state", "uptime", "connections", "requests", "memory")


def headline(status: dict[str, Any]) -> str:
    where = ", ".join(status["addresses"]) or "the bus"
    state = f"Generation {status['generation']}" if status["generation"] else "Starting"
    return f"{state} on {where}"


def table(status: dict[str, Any]) -> str:
    rows = [[name.upper() for name in _COLUMNS]]
    for worker in status["workers"]:
        shown = {"uptime": duration(worker["uptime"]), "memory": mebibytes(worker["memory"])}
        rows.append([str((worker | shown)[name]) for name in _COLUMNS])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if why := status["not_preloaded_because"]:
        lines.append(f"The app is not preloaded, because loading it leaves {why}.")
    return "\n".join([headline(status), *lines])


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f}M"


def duration(seconds: float) -> str:
    for unit, size, part, part_size in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // part_size:02.0f}{part}"
    return f"{seconds:.0f}s"
