"""An engine in the test's own process, on real sockets."""

import asyncio
import contextlib
import os
import socket

import pytest

from aiocluster._channel import control
from aiocluster._channel.courier import Courier
from aiocluster._channel.scoreboard import BEGUN, CONNECTIONS, ENDED, Scoreboard, new_slot
from aiocluster._engines.aiohttp import AiohttpEngine
from aiocluster._engines.asgi import AsgiEngine
from aiocluster._engines.base import Host
from aiocluster._os.certificates import load_context
from aiocluster._primary.dealer import Dealer
from aiocluster._settings import Settings
from aiocluster._worker.accepting import Balanced, start_accepting, stop_accepting
from aiocluster._worker.draining import Drain
from aiocluster._worker.moving import take
from support.as_asgi import as_asgi
from support.certificates import TRUSTING, write_certificate
from support.client import Client, connect
from support.processes import until
from support.program import POLICIES


class Server:
    def __init__(self, stack, engine, app, settings):
        self.stack = stack
        settings = Settings(**settings)
        self.scoreboard = Scoreboard()
        self.slot = self.scoreboard.claim()
        stack.callback(self._close_scoreboard)
        self.host = Host(settings, new_slot(), load_context(settings))
        self.ssl = self.host.tls and TRUSTING
        self.engine = engine(app, self.host)

    async def start(self):
        await self.stack.enter_async_context(self.engine.running())
        self.host.begin_serving()
        self.stack.push_async_callback(self._stop)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            listener.setblocking(False)
            self.port = listener.getsockname()[1]
            self.url = f"{'https' if self.ssl else 'http'}://127.0.0.1:{self.port}"
            policy, fd = self.host.settings.policy, os.dup(listener.fileno())
            self.acceptor = start_accepting([fd], self.engine, policy, self.scoreboard, self.slot)
            self.dealer = None
            if policy in ("round-robin", "sticky"):
                self.acceptor.close()
                self._deal_from(listener.dup(), sticky=policy == "sticky")
        return self

    def _deal_from(self, listener, sticky):
        """Both ends of a worker's control channel."""
        ours, theirs = control.pair()
        primary = control.Channel(ours, lambda frame, _: courier.on_answer(frame.taken))
        self.channel = control.Channel(
            theirs, lambda *got: take(*got, self.channel, self.engine, self.host)
        )
        courier = Courier(primary)
        self.acceptor = self.dealer = Dealer([listener], sticky=sticky)
        self.dealer.seat({1: (0, courier)})
        for end in (self.dealer.drop_the_rest, primary.close, self.channel.close):
            self.stack.callback(end)

    async def connect(self):
        return await self.stack.enter_async_context(connect(self.port, ssl=self.ssl))

    def connect_blocking(self, buffer=65536):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        sock.connect(("127.0.0.1", self.port))
        return self.ssl.wrap_socket(sock, server_hostname="127.0.0.1") if self.ssl else sock

    async def pair(self, first=b""):
        """A client on a socket pair, and its connection, which finds `first` already waiting."""
        ours, theirs = socket.socketpair()
        ours.sendall(b"" if self.ssl else first)
        before = set(self.host.connections)
        self.engine.adopt(socket.SocketType(theirs.family, theirs.type, 0, theirs.detach()), "")
        [connection] = self.host.connections - before or [None]
        options = {"ssl": self.ssl, "server_hostname": "127.0.0.1"} if self.ssl else {}
        client = Client(*await asyncio.open_connection(sock=ours, **options))
        if self.ssl:
            client.send(first)
        self.stack.push_async_callback(client.close)
        return client, connection

    def drain(self, timeout=20, *, stopping=True):
        drain = Drain(self.host)
        drain.limit(timeout, stopping=stopping)
        if self.dealer:
            self.dealer.stop()
            self.channel.read()
        stop_accepting(self.acceptor, self.host, stopping=stopping)
        return asyncio.create_task(drain.run())

    def _close_scoreboard(self):
        if isinstance(getattr(self, "acceptor", None), Balanced):
            self.acceptor._slot.release()
        self.scoreboard.close()

    async def _stop(self):
        self.acceptor.close()
        for connection in list(self.host.connections):
            connection.abort()
        for task in self.host.work:
            task.cancel()
        await until(lambda: not (self.host.connections or self.host.work))
        self.host.stop_ticking()
        slot = self.host.slot
        assert (slot[CONNECTIONS], slot[BEGUN], self.host.outbox.unstarted) == (0, slot[ENDED], 0)


def pytest_generate_tests(metafunc):
    """Every policy, but for tests on a socket pair, which no policy sees."""
    if "policy" in metafunc.fixturenames:
        paired = "pair" in metafunc.function.__code__.co_names
        metafunc.parametrize("policy", POLICIES[:1] if paired else POLICIES)


@pytest.fixture
def engine():
    """A module that holds for both engines overrides this."""
    return "aiohttp"


@pytest.fixture
def tls():
    return False


@pytest.fixture
async def start(engine, tls, policy, tmp_path):
    """It takes an aiohttp handler for either engine, or with `asgi` an ASGI app."""

    def start(app, *, asgi=False, **settings):
        if tls:
            settings |= write_certificate(tmp_path)
        if engine == "asgi" and not asgi:
            app, asgi = as_asgi(app), True
        kind = AsgiEngine if asgi else AiohttpEngine if engine == "aiohttp" else engine
        return Server(stack, kind, app, settings | {"policy": policy}).start()

    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    async with contextlib.AsyncExitStack() as stack:
        yield start
    assert not errors
