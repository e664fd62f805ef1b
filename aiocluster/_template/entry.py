"""The ways in which a template's process begins."""

import asyncio
import atexit
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
from typing import NoReturn

from .. import _role
from .._channel import frames
from .._os import inheritance, processes
from .._os.descriptors import occupy_standard_descriptors
from .._worker.process import disown_finalizers
from .bytecode import distrust_older_bytecode
from .loading import Given, Script, Source
from .template import Template


def run_fresh() -> NoReturn:
    """In a new interpreter."""
    order = json.loads(os.environ.pop("_AIOCLUSTER_TEMPLATE"))
    if order["protocol"] != frames.PROTOCOL:
        sys.exit(frames.INCOMPATIBLE)
    sys.argv = order["argv"]
    source = Script(**order["script"]) if "script" in order else Given(**order["imports"])
    run_new(order["channel"], source, order["began"])


def run_new(fd: int, source: Source, cluster_began_ns: int) -> NoReturn:
    """In a process that has run none of the app's code."""
    processes.leave_signals_to_primary()
    occupy_standard_descriptors()
    faulthandler.enable(2)
    _role.supervised = True
    distrust_older_bytecode(cluster_began_ns)
    channel = socket.socket(fileno=fd)
    channel.set_inheritable(False)
    Template(channel, source).run(judge=True)


def run_forked(
    channel: socket.socket,
    source: Given,
    *,
    caller_is_app: bool,
    keep_connections: bool,
) -> NoReturn:
    """In a fork of the caller, somewhere deep in its stack and its running loop."""
    os.setsid()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    processes.leave_signals_to_primary()
    _role.supervised = True
    asyncio._set_running_loop(None)
    inheritance.cut_off_parent(connections=not keep_connections, spare=channel.fileno())
    gc.freeze()  # Nothing of the caller's is ever finalised here.
    disown_finalizers()
    if not caller_is_app:
        atexit._clear()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        multiprocessing._children.clear()  # Its exit hook would try to join the caller's.
    sys.path[:] = map(os.path.realpath, sys.path)  # A link that is switched later is not for us.
    Template(channel, source).run(judge=False)  # It was judged before the fork took its threads.
