"""The `aiocluster` command."""

import argparse
import os
import sys
from typing import NoReturn

from .._settings import DECLARED, flag, read_settings, unknown_setting, variable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"aiocluster: {message}. See `{self.prog} --help`.\n")


def main() -> None:
    options, unknown = _parser().parse_known_args()
    from .._serve import run
    from .._serve.foreground import exiting_on_error

    with exiting_on_error():
        if unknown:
            raise unknown_setting(unknown[0].partition("=")[0], [flag(name) for name in DECLARED])
        given = {name: getattr(options, name) for name in DECLARED}
        sys.path.insert(0, os.getcwd())  # As `python -m` has it.
        run(options.app, read_settings(given, flag))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiocluster", description="Run a Python asyncio server on every core.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="serve an app", allow_abbrev=False)
    run.add_argument("app", help="package.module:name or path/file.py:name")
    for name, setting in DECLARED.items():
        default = "" if setting.default is None else f" Default: {setting.default}."
        help = f"{setting.metadata['help']}{default} [{variable(name)}]"
        if name == "bind":
            run.add_argument(flag(name), action="append", metavar="ADDRESS", help=help)
        elif name == "preload":
            run.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=help)
        else:
            run.add_argument(flag(name), metavar=name.rpartition("_")[2].upper(), help=help)
    return parser
