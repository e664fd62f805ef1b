"""A pytest plugin that puts our engine behind aiohttp's runners and sites."""

import asyncio
import contextlib
import os
import socket
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import uvloop
from aiohttp import web

from aiocluster._channel.scoreboard import new_slot
from aiocluster._engines.aiohttp.engine import AiohttpEngine, Options
from aiocluster._engines.base import Host
from aiocluster._engines.wire import Loop
from aiocluster._os.accepting import Acceptor
from aiocluster._settings import Settings
from aiocluster._worker.draining import Drain

REASONS = tomllib.loads(Path(__file__).with_name("not_applicable.toml").read_text())
NOT_APPLICABLE = {name: group["why"] for group in REASONS.values() for name in group["tests"]}

uvloop.new_event_loop = Loop


class OurServer:
    """Stands where aiohttp has its `web.Server`."""

    def __init__(self, target, options):
        self.host = Host(Settings(), new_slot())
        self.engine = AiohttpEngine(target, self.host)
        for name in options.keys() & {option.name for option in fields(Options)}:
            setattr(self.engine.options, name, options[name])
        self.stack = contextlib.AsyncExitStack()

    async def start(self):
        await self.stack.enter_async_context(self.engine.running())
        self.host.begin_serving()
        self.stack.callback(self.host.stop_ticking)
        self.stack.push_async_callback(self.drain)
        return self

    def listen(self, sock):
        sock.listen()
        sock.setblocking(False)
        self.stack.enter_context(sock)
        acceptor = Acceptor([sock.dup()], self.engine.adopt)
        acceptor.resume()
        self.stack.callback(acceptor.close)

    async def drain(self):
        await self.engine.announce_drain()
        for connection in list(self.host.connections):
            connection.close_if_idle()
        drain = Drain(self.host)
        drain.limit(1, stopping=True)
        await drain.run()


async def setup(runner):
    if isinstance(runner, web.AppRunner):
        target, options = runner.app, runner._kwargs
    else:
        target, options = runner._web_server.request_handler, runner._kwargs
    runner._server = await OurServer(target, options).start()


async def cleanup(runner):
    if runner._server is not None:
        await runner._server.stack.aclose()
        await asyncio.sleep(0)


async def start_site(site):
    site._runner.server.host.tls = site._ssl_context
    site._runner.server.engine._prepare()
    sock = getattr(site, "_sock", None) or socket.create_server((site._host, site._port))
    site._runner._reg_site(site)
    site._runner.server.listen(sock)
    site._server = type("Listening", (), {"sockets": [sock]})


@pytest.fixture(autouse=True)
def our_engine(monkeypatch):
    monkeypatch.setattr(web.BaseRunner, "setup", setup)
    monkeypatch.setattr(web.BaseRunner, "cleanup", cleanup)
    monkeypatch.setattr(web.SockSite, "start", start_site)
    monkeypatch.setattr(web.TCPSite, "start", start_site)
    # So that no test can pass on aiohttp's own server by mistake.
    monkeypatch.setattr(web.Server, "__call__", None)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if why := NOT_APPLICABLE.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=why))
        if os.geteuid() == 0 and "without_read_permission" in item.name:
            item.add_marker(pytest.mark.skip(reason="Root can read any file."))
    unknown = NOT_APPLICABLE.keys() - {item.originalname for item in items}
    if unknown and not config.option.keyword:
        raise pytest.UsageError(f"not_applicable.toml lists tests that do not exist: {unknown}")
