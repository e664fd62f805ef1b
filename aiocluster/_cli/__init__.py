"""The `aiocluster` command."""

import argparse
import json
import os
import sys
from typing import Any, NoReturn

from .._errors import ClusterError, SettingsError, exiting_on_error
from .._os.tuning import collect_less_often
from .._settings import (
    DECLARED,
    flag,
    parse_setting,
    parse_worker_count,
    read_settings,
    unknown_setting,
    variable,
)

_CONTROL_COMMANDS = {
    "status": "show the workers",
    "top": "watch the workers live; q leaves",
    "stacks": "print every worker's threads and tasks",
    "reload": "put new code in new workers, all or nothing",
    "restart": "replace the workers, on the code that is serving",
    "scale": "change the number of workers",
    "stop": "finish the work in flight, and exit",
    "send": "send a message to every worker, or to one",
    "gather": "ask every worker, and print the replies as JSON",
}
_SPECIAL_FLAGS: dict[str, dict[str, Any]] = {
    "bind": {"action": "append", "metavar": "ADDRESS"},
    "preload": {"action": argparse.BooleanOptionalAction},
    "pathsend": {"action": argparse.BooleanOptionalAction},
    "access_log": {"action": argparse.BooleanOptionalAction},
    "admin": {"metavar": "ADDRESS"},
    "watch": {"nargs": "?", "const": True, "metavar": "PATHS"},
    "control": {"metavar": "PATH"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"aiocluster: {message}. See `{self.prog} --help`.\n")


def main() -> None:
    collect_less_often()
    parser = _parser()
    options, unknown = parser.parse_known_args()
    with exiting_on_error():
        if options.command == "run":
            _run(options, unknown, parser)
        else:
            _control(parser.parse_args())


def _run(options: argparse.Namespace, unknown: list[str], parser: argparse.ArgumentParser) -> None:
    if unknown:
        raise unknown_setting(unknown[0].partition("=")[0], [flag(name) for name in DECLARED])
    if options.app is None and isinstance(options.watch, str):  # As in `run --watch app:app`.
        options.app, options.watch = options.watch, True
    if options.app is None:
        parser.error("the following arguments are required: app")
    if options.chdir:
        directory = os.path.abspath(os.path.expanduser(options.chdir))
        try:
            os.chdir(directory)
        except OSError as error:
            raise SettingsError(f"--chdir cannot be {directory!r}: {error.strerror}.") from None
        os.environ["PWD"] = directory  # As a shell would, which keeps its links unresolved.
    sys.path.insert(0, os.getcwd())  # As `python -m` has it.
    settings = read_settings({name: getattr(options, name) for name in DECLARED}, flag)
    from .head_start import fork_template

    first_template = fork_template(options.app)
    from .._serve import run

    run(options.app, settings, first_template=first_template)


def _control(options: argparse.Namespace) -> NoReturn:
    from .control import run_command

    request = {"command": options.command}
    if options.command == "scale":
        request["workers"] = parse_worker_count(options.workers)
    elif options.command in ("send", "gather"):
        request |= _message(options)
    name, path = options.name, options.control
    if name is None and path is None:  # The same variables that configured the cluster.
        settings = read_settings({})
        name, path = settings.name, settings.control if isinstance(settings.control, str) else None
    try:
        sys.exit(run_command(request, name, path, getattr(options, "json", False)))
    except KeyboardInterrupt:
        print("aiocluster: Interrupted. The cluster goes on with it.", file=sys.stderr)
        sys.exit(130)
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot talk to the cluster: {error}.") from None


def _message(options: argparse.Namespace) -> dict[str, Any]:
    from .._bus.codec import ANY, PRIMARY

    try:
        message = {"type": options.type, "data": json.loads(options.data)}
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"""The data is not JSON: {error}. Write text as '"text"'.""") from None
    if options.command == "gather":
        return message | {"timeout": parse_setting("ready_timeout", options.timeout, "--timeout")}
    if (to := options.to.strip().lower()).isdecimal():
        return message | {"to": int(to)}
    if to not in (words := {"all": None, "any": ANY, "primary": PRIMARY}):
        raise SettingsError(
            f"--to cannot be {options.to!r}: give a worker's id, all, any or primary."
        )
    return message | {"to": words[to]}


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiocluster", description="Run a Python asyncio server on every core.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="serve an app", allow_abbrev=False)
    run.add_argument("app", nargs="?", help="package.module:name or path/file.py:name")
    run.add_argument("--chdir", metavar="DIR", help="Start here. A reload follows its links anew.")
    for name, setting in DECLARED.items():
        default = "" if setting.default is None else f" Default: {setting.default}."
        how = _SPECIAL_FLAGS.get(name, {"metavar": name.rpartition("_")[2].upper()})
        run.add_argument(
            flag(name), help=f"{setting.metadata['help']}{default} [{variable(name)}]", **how
        )
    for name, help in _CONTROL_COMMANDS.items():
        command = commands.add_parser(name, help=help, description=help)
        which = command.add_mutually_exclusive_group()
        which.add_argument("--name", help="the cluster's name; by default, the one started here")
        which.add_argument("--control", metavar="PATH", help="the cluster's control socket")
        if name == "status":
            command.add_argument("--json", action="store_true", help="print JSON, not a table")
        if name in ("send", "gather"):
            command.add_argument("type", metavar="TYPE")
            command.add_argument("data", metavar="JSON", nargs="?", default="null")
        if name == "send":
            command.add_argument("--to", default="all", help="a worker's id, all, any or primary")
        if name == "gather":
            command.add_argument("--timeout", default="30s", help="for each reply; by default 30s")
        if name == "scale":
            command.add_argument("workers", metavar="N")
    return parser
