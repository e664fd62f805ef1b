"""The ways of getting hold of the app.

Each calls `then` and does not return, since a script that is run again must stay inside its
serve() call: the `with` and `finally` blocks around that call have not ended.
"""

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .. import _role
from .._errors import SettingsError, StartError
from .._os.invocation import CommandLine
from .._settings import Settings

# Takes the app, its lifespan and kwargs, and the settings if a script has just given them anew.
Then = Callable[[Any, Any, dict[str, Any] | None, Settings | None], NoReturn]


@dataclass(frozen=True)
class Given:
    """Import strings; or objects, if the template was forked from their owner."""

    app: Any
    lifespan: Any
    kwargs: dict[str, Any] | None

    def load(self, then: Then) -> NoReturn:
        then(self.app, self.lifespan, self.kwargs, None)


class Script(CommandLine):
    def load(self, then: Then) -> NoReturn:
        _role.on_serve = then
        name = self.arguments[0]
        sys.argv = list(self.arguments)
        try:
            if self.kind == "-m":
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.realpath(name), run_name="__main__")
        except SystemExit as error:
            if error.code:
                raise
        raise StartError(f"{name} ended without calling serve().")


Source = Given | Script


def split_import_string(text: str) -> tuple[str, str]:
    module, _, name = (part.strip() for part in text.rpartition(":"))
    if not module or not all(part.isidentifier() for part in name.split(".")):
        remedy = 'Write "package.module:name" or "path/file.py:name"'
        if name.endswith(")"):
            remedy += "; a factory is named without parentheses"
        raise SettingsError(f"{text!r} does not name an app. {remedy}.")
    return module, name


def is_file(module: str) -> bool:
    return module.endswith(".py") or os.sep in module


def import_object(text: str) -> Any:
    module_name, name = split_import_string(text)
    module = _import_file(module_name) if is_file(module_name) else _import_module(module_name)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        from difflib import get_close_matches

        near = get_close_matches(name, [key for key in vars(module) if key[0] != "_"], n=1)
        remedy = f"Did you mean {near[0]!r}?" if near else "Check the name after the colon."
        raise StartError(f"{module_name!r} has nothing named {name!r}. {remedy}") from None


def _import_module(name: str) -> ModuleType:
    remedy = "Check the name, or start from the directory that holds it."
    if name.startswith("."):
        raise StartError(f"Cannot import the relative name {name!r}. Give it in full.")
    try:
        __import__(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # One of the app's own imports, so its traceback is wanted.
        raise StartError(
            f"There is no module {name!r} in {os.getcwd()} or on sys.path. {remedy}"
        ) from None
    return sys.modules[name]


def _import_file(text: str) -> ModuleType:
    path = Path(text).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise StartError(f"There is no Python file {path}. Check the path before the colon.")
    # Import it under its real name, so that relative imports, pickling and its importers work.
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    name = ".".join(parts).removesuffix(".__init__")
    sys.path.insert(0, str(root))
    if "." not in path.stem and (parts[0] not in sys.modules or len(parts) > 1):
        return _import_module(name)
    # Its name is taken, or is not one that `import` can find.
    spec = importlib.util.spec_from_file_location(f"_app_{path.stem.replace('.', '_')}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
