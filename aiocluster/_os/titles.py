"""What `ps` shows."""

from .invocation import original_environment


def set_title(name: str | None, role: str) -> None:
    original_environment()  # While it is still there. The title is written over it.
    from setproctitle import setproctitle

    setproctitle(f"aiocluster {role}" + (f" [{name}]" if name else ""))
