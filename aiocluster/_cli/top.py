"""`aiocluster top`."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import Any, Literal

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .showing import duration, headline, mebibytes

Status = dict[str, Any]

INTERVAL = 1.0
_STATES = {"serving": "green", "starting": "cyan", "draining": "yellow", "blocked": "bold red"}
# Each column, and the narrowest terminal that has room for it.
_COLUMNS = {
    "ID": 0,
    "INDEX": 96,
    "PID": 80,
    "GEN": 80,
    "STATE": 0,
    "UPTIME": 96,
    "REQ/S": 0,
    "CONNS": 50,
    "IN FLIGHT": 66,
    "LAG": 0,
    "CPU": 0,
    "MEMORY": 56,
}


def run(ask: Callable[[], Status]) -> None:
    """Where there is no terminal, it prints one view."""
    console, before = Console(highlight=False), ask()
    time.sleep(INTERVAL / 4)
    if not console.is_terminal:
        console.print(view(before, ask(), console.width, sys.maxsize))
        return
    live = Live(console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live, _keyboard() as wait_for_key:
        while True:
            before, earlier = ask(), before
            live.update(view(earlier, before, *console.size), refresh=True)
            if wait_for_key(INTERVAL).lower() == b"q":
                return


def view(before: Status, now: Status, width: int, height: int) -> Group:
    seconds = max(now["uptime"] - before["uptime"], 0.001)
    earlier = {worker["id"]: worker for worker in before["workers"]}
    workers = sorted(now["workers"], key=lambda worker: (worker["index"], worker["id"]))
    rates = {
        worker["id"]: [
            (worker[name] - earlier.get(worker["id"], {}).get(name, 0)) / seconds
            for name in ("requests", "cpu")
        ]
        for worker in workers
    }
    columns = [name for name, least in _COLUMNS.items() if width >= least]
    table = Table(box=None, pad_edge=False, header_style="bold", collapse_padding=width < 72)
    for name in columns:
        justify: Literal["left", "right"] = "left" if name == "STATE" else "right"
        table.add_column(name, justify=justify, no_wrap=True)
    room = max(height - 4, 1)
    if len(workers) > room:  # Those in trouble must not be the ones left out.
        workers.sort(key=lambda worker: -worker["lag"])
        table.caption = f"and {len(workers) - room + 1} more, with less lag"
        room -= 1
    for worker in workers[:room]:
        cells = _cells(worker, *rates[worker["id"]])
        table.add_row(*(cells[name] for name in columns))
    summary = (
        f"{sum(rate for rate, _ in rates.values()):,.0f} requests/s, "
        f"{sum(worker['connections'] for worker in workers):,} connections, {now['policy']}"
    )
    spare = min(max(height - len(workers) - 5, 0), 12)
    events = [
        _line(f"{time.strftime('%H:%M:%S', time.localtime(event['time']))} {event['text']}", "dim")
        for event in now["events"][::-1][:spare]
    ]
    return Group(
        _line(headline(now), "bold"), _line(summary), "", table, *[""] * bool(events), *events
    )


def _cells(worker: Status, requests: float, cpu: float) -> dict[str, Text | str]:
    lag = worker["lag"]
    state = "blocked" if lag >= 1 else worker["state"]
    lag_style = "bold red" if lag >= 1 else "yellow" if lag >= 0.05 else ""
    return {
        "ID": str(worker["id"]),
        "INDEX": str(worker["index"]),
        "PID": str(worker["pid"]),
        "GEN": str(worker["generation"]),
        "STATE": Text(state, _STATES[state]),
        "UPTIME": duration(worker["uptime"]),
        "REQ/S": f"{requests:,.0f}",
        "CONNS": f"{worker['connections']:,}",
        "IN FLIGHT": f"{worker['in_flight']:,}",
        "LAG": Text(f"{lag:.1f}s" if lag >= 1 else f"{lag * 1000:.0f}ms", lag_style),
        "CPU": Text(f"{max(cpu, 0):.0%}", "yellow" if cpu >= 0.9 else ""),
        "MEMORY": mebibytes(worker["memory"]),
    }


def _line(text: str, style: str = "") -> Text:
    shown = "".join(letter if letter.isprintable() else " " for letter in text)
    return Text(shown, style, no_wrap=True, overflow="ellipsis")


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits so long for a key."""
    keys = [0] if os.isatty(0) else []
    with contextlib.ExitStack() as stack:
        if keys:
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield lambda timeout: os.read(0, 1) if select.select(keys, [], [], timeout)[0] else b""
