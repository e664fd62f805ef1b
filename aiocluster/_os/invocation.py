"""How this program was started, so that a template can be started the same way."""

import functools
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

_FIRST_PID = os.getpid()
_HARNESSES = {"_pytest", "unittest", "doctest", "IPython", "ipykernel", "pdb", "code", "_pyrepl"}


@dataclass(frozen=True)
class CommandLine:
    options: list[str]  # The interpreter's own.
    kind: str  # "-m", "-c", or "" for a script.
    arguments: list[str]  # Starting with the module, command or script.


def command_line() -> CommandLine:
    options: list[str] = []
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        if word.startswith("--"):
            if word == "--":
                break
            options += [word, words.pop(0)] if word == "--check-hash-based-pycs" else [word]
            continue
        # Short options can be joined, as in -um or -Wignore. These four take a value.
        at = next((i for i, letter in enumerate(word) if letter in "mcWX"), len(word))
        options += [f"-{letter}" for letter in word[1:at] if letter != "i"]
        if at < len(word):
            value = word[at + 1 :] or words.pop(0)
            if word[at] in "mc":
                return CommandLine(options, f"-{word[at]}", [value, *words])
            options += [f"-{word[at]}", value]
    return CommandLine(options, "", words)


def can_run_again() -> bool:
    """Whether the caller is a real script or -m module, in its first process."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    multiprocessing = sys.modules.get("multiprocessing")
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    return (
        main is not None
        and os.path.isfile(main)
        and not sys.flags.interactive
        and os.getpid() == _FIRST_PID
        and not (multiprocessing and multiprocessing.parent_process())
        and _HARNESSES.isdisjoint(name.partition(".")[0] for name in callers)
    )


@functools.cache
def original_environment() -> dict[str, str]:
    """The variables as they were before the program, or its .env file, changed any."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except PermissionError:  # The program has given up root.
        return dict(os.environ)
    return dict(os.fsdecode(entry).split("=", 1) for entry in entries if b"=" in entry)


def original_directory() -> str:
    """Where the program was started, if its command line still tells after a chdir()."""
    line = command_line()
    main = getattr(sys.modules["__main__"], "__file__", "")
    if line.kind == "-m":
        package = os.sep + line.arguments[0].replace(".", os.sep)
        start = main.rpartition(package)[0]
        if start == os.path.realpath(os.environ.get("PWD", "")):
            return str(start)
    elif main.endswith(os.sep + line.arguments[0]):
        return str(main.removesuffix(line.arguments[0]).rstrip(os.sep) or os.sep)
    return os.getcwd()


def as_typed(path: str) -> str:
    """`path` through the symbolic links that the user went through to reach it.

    getcwd() and sys.path have them resolved, which would pin a `current` link to its first target.
    """
    path = os.path.abspath(path)
    line = command_line()
    typed = [os.environ.get("PWD", ""), os.path.dirname(sys.orig_argv[0])]
    if not line.kind and line.arguments:
        typed.append(os.path.dirname(line.arguments[0]))
    for directory in filter(os.path.isabs, typed):
        for link in (Path(directory), *Path(directory).parents):
            if link.is_symlink() and Path(path).is_relative_to(real := link.resolve()):
                return str(link / Path(path).relative_to(real))
    return path
