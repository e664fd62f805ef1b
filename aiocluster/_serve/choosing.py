"""Which way of making templates fits what serve() was given."""

import json
import os
import sys
from typing import Any

from .._bus.codec import require_json
from .._errors import SettingsError
from .._log import log
from .._os import invocation
from .._primary.origin import Origin
from .._settings import Settings
from .._template.loading import is_file, split_import_string
from .._worker import hooks
from .origins import Forked, Imported, Kwargs, RunAgain

MAX_KWARGS_BYTES = 64 * 1024


def choose_origin(
    app: object, lifespan: Any, kwargs: Kwargs, settings: Settings, *, blocking: bool
) -> Origin:
    _check_arguments(app, lifespan, kwargs, settings)
    if isinstance(app, str):
        _check_decorators_reach(app)
        return Imported(app, lifespan and _import_string_of(lifespan), kwargs)

    # Only now, since with an import string the primary has no use for a worker's modules.
    from .._template.safety import find_hazard, find_lost_thread
    from .._worker.kinds import kind_of

    if app is not None:
        kind_of(app, settings.interface, kwargs)
    can_run_again = blocking and invocation.can_run_again()
    if settings.preload is False:
        if not can_run_again:
            raise SettingsError(
                'With preload off, each worker must load the app: give serve() "module:name".'
            )
        return RunAgain()
    hazard = find_hazard() if blocking and settings.preload is None else None
    if hazard and can_run_again:
        return RunAgain(hazard)
    # An `async with` caller's connections fail loudly when used. A thread that is missing hangs.
    if lost := hazard if blocking else find_lost_thread():
        log.warning("This program has %s, which its workers will not have.", lost)
    return Forked(
        app,
        lifespan,
        kwargs,
        caller_is_app=blocking,
        keep_connections=blocking and not hazard,
        later=RunAgain() if can_run_again else None,
    )


def _check_arguments(app: object, lifespan: Any, kwargs: Kwargs, settings: Settings) -> None:
    if app is None and settings.addresses:
        raise SettingsError("There is no app to serve. To run workers for the bus, add bind=[].")
    try:
        if lifespan is not None and not isinstance(lifespan, str):
            hooks.require_lifespan(lifespan)
        if not isinstance(kwargs, dict | None):
            raise TypeError(f"kwargs is a dict of the factory's arguments, not {kwargs!r}.")
        require_json(kwargs, "kwargs")
    except TypeError as error:
        raise SettingsError(str(error)) from None
    if len(json.dumps(kwargs)) > MAX_KWARGS_BYTES:
        raise SettingsError(
            f"kwargs is over {MAX_KWARGS_BYTES:,} bytes. Pass a file's path instead."
        )


def _import_string_of(lifespan: Any) -> str:
    if isinstance(lifespan, str):
        split_import_string(lifespan)
        return lifespan
    if lifespan.__module__ == "__main__" or "<" in lifespan.__qualname__:
        raise SettingsError(
            f"The lifespan {lifespan.__qualname__} cannot reach workers that import the app. "
            "Move it to the top level of the app's module."
        )
    return f"{lifespan.__module__}:{lifespan.__qualname__}"


def _check_decorators_reach(app: str) -> None:
    """Workers that import the app never run the calling script, unless it is the app."""
    from .._bus.worker import end

    module, _ = split_import_string(app)
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", ""))
    if is_file(module):
        is_the_script = script == os.path.realpath(module)
    else:
        is_the_script = script.endswith(f"/{module.replace('.', '/')}.py")
    handlers = (handler.function for handler in end.inbox.handlers.values())
    for function in (*hooks.lifespans, *hooks.once_jobs, *hooks.singletons.values(), *handlers):
        if getattr(function, "__module__", None) == "__main__" and not is_the_script:
            raise SettingsError(
                f"{function.__qualname__} is registered in the calling script, which workers that "
                f"import {app!r} never run. Move it to that module, or pass the app itself."
            )
