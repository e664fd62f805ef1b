"""Running an aiohttp handler, and writing what it returns."""

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, cast

from aiohttp import hdrs, web
from aiohttp.http import HttpVersion11, RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import PayloadAccessError, RequestPayloadError

from ..base import Activity, Socket
from ..http import WEBSOCKET_CLOSE_TIMEOUT
from .plain import serialize
from .protocol import AiohttpProtocol
from .request import InvitingReader, Request, Writer

if TYPE_CHECKING:
    from .engine import AiohttpEngine

_EXPECT = hdrs.EXPECT
_FOR, _PROTO = hdrs.X_FORWARDED_FOR, hdrs.X_FORWARDED_PROTO
_new = object.__new__


class AiohttpConnection(AiohttpProtocol):
    __slots__ = ("_ending_stream", "_said_goodbye", "response", "writer")

    def __init__(self, engine: "AiohttpEngine", sock: Socket, peer: Any) -> None:
        AiohttpProtocol.__init__(self, engine, sock, peer)
        # These two are set only when a response goes out through aiohttp's own writer.
        self.writer: Writer | None = None
        self.response: web.StreamResponse | None = None
        self._ending_stream = False
        self._said_goodbye = False

    async def respond(self) -> None:
        message, payload, engine = self.message, self.payload, self.engine
        self.host.outbox.unstarted -= 1
        request: Request = _new(engine.request_class)
        request._message = message
        request._protocol = self
        request._payload = payload
        request._headers = message.headers
        request._method = message.method
        request._version = message.version
        request._rel_url = message.url
        request._cache = {}
        request._task = self.task  # type: ignore[assignment]
        keep_alive, whole = False, None
        try:
            if payload is not EMPTY_PAYLOAD or message.path[0] != "/":
                self._complete(request)
            headers = message.headers
            if self.host.proxies.worth_looking and (_FOR in headers or _PROTO in headers):
                self._look_behind_proxy(request)
            try:
                response = await engine.dispatch(request)(request)
            except web.HTTPException as error:
                response = error.with_traceback(None)
            if (
                type(response) in engine.plain_classes
                and self.writer is None
                and message.version is HttpVersion11
                and message.method not in {"HEAD", "CONNECT"}
            ):
                keep_alive = response._keep_alive is not False and self.will_keep_alive(message)
                whole = serialize(response, keep_alive)  # type: ignore[arg-type]
            if whole is None:
                keep_alive = await self._write(request, response)
            else:
                self.status = response._status
        except GeneratorExit:
            raise
        except BaseException as error:  # Even SystemExit, which would end the worker's loop.
            keep_alive = False
            await self._write_error(request, error)
        finally:
            if payload is not EMPTY_PAYLOAD or self.writer is not None or self._parser_is_spent:
                self._release(request)
            del self.message  # Or each idle connection would hold its last request's headers.
            if whole is None:
                self.finish(keep_alive)
            else:
                self.send_whole(whole, keep_alive)

    def _complete(self, request: Request) -> None:
        """The rarer parts of building a request."""
        message = self.message
        if message.path[0] != "/":  # aiohttp's constructor knows the other forms of a target.
            cast(Any, request).__init__(
                message,
                self.payload,
                self,
                request._payload_writer,
                self.task,
                self.host.loop,
                client_max_size=request._client_max_size,
                client_max_fields=request._client_max_fields,
            )
        # An Application answers Expect through its route's expect handler.
        if _EXPECT in message.headers and self.body_incomplete and not hasattr(request, "_app"):
            self.payload.__class__ = InvitingReader

    def _look_behind_proxy(self, request: Request) -> None:
        chain, schemes = (",".join(request._headers.getall(name, ())) for name in (_FOR, _PROTO))
        client, secure = self.host.proxies.resolve(self.peername, chain, schemes)
        if client is not None:
            request._transport_peername = (client, 0)
            self.forwarded_for = client
        if secure is not None:
            request._cache["scheme"] = "https" if secure else "http"

    def _release(self, request: Request) -> None:
        request._finish()
        payload = self.payload
        self.forget_request()
        payload.set_exception(PayloadAccessError())
        if self.writer is not None:
            self.writer._protocol = _RETIRED  # A late write must not land in the next response.
            self.writer = self.response = None

    def open_writer(self, request: Request) -> Writer:
        if request._task is not self.task or request._task.done():
            return Writer(_RETIRED, self.host.loop)
        self.writer = Writer(cast(Any, self), self.host.loop)
        return self.writer

    def invite_body(self) -> None:
        wanted = self.message.headers[_EXPECT].lower() == "100-continue"
        if wanted and self.message.version == HttpVersion11 and not self.response:
            self.send_continue()

    def will_keep_alive(self, message: RawRequestMessage) -> bool:
        expects = self.body_incomplete and _EXPECT in message.headers
        return not message.should_close and self.may_keep_alive(expects)

    async def _write(self, request: Request, response: web.StreamResponse) -> bool:
        """Write any response by aiohttp's own code. Returns whether the connection can go on."""
        if not hasattr(response, "prepare"):
            raise TypeError(f"The handler returned {response!r} instead of a response.")
        if self.response is None and getattr(response, "_eof_sent", False):
            raise RuntimeError("The handler returned a response that was sent before.")
        if self.response is not None and self.response is not response:
            raise RuntimeError("The handler began one response, and then gave another.")
        if not (isinstance(response, web.FileResponse) and response.prepared):
            await response.prepare(request)
        await response.write_eof()
        writer = self.writer
        assert writer is not None
        if response._must_be_empty_body:
            delimited = self.message.method != "CONNECT"
        else:
            # A body that is not of its stated length would corrupt the next response.
            sent_file = isinstance(response, web.FileResponse) and writer.length is not None
            delimited = writer.chunked or writer.length == 0 or sent_file
        asked_to_close = response.headers.get(hdrs.CONNECTION, "").lower() == "close"
        return delimited and bool(response.keep_alive) and not asked_to_close

    async def _write_error(self, request: Request, error: BaseException) -> None:
        assert self.task is not None
        cancelled = isinstance(error, asyncio.CancelledError) and self.task.cancelling()
        gone = self.transport is None or self.transport.is_closing() or self._said_goodbye
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        if isinstance(error, RequestPayloadError):
            status = HTTPStatus(self.body_fault.status if self.body_fault else 400)
        elif not (cancelled or (gone and isinstance(error, ConnectionError))):
            self.engine.options.logger.error("Error handling %s", self.describe(), exc_info=error)
            if isinstance(error, TimeoutError):
                status = HTTPStatus.GATEWAY_TIMEOUT
        if gone:
            return
        writer = request._payload_writer
        if self._ending_stream:
            await writer.write_eof()
        elif self.response is not None and writer.output_size:
            if not writer.chunked and writer.length is None:
                self.reset()
        elif not cancelled:
            await self._write_status(request, status)

    async def _write_status(self, request: Request, status: HTTPStatus) -> None:
        text = f"{status.value} {status.phrase}\n\n{self.body_fault or status.description}"
        self.keep_alive_allowed = False
        self.response = None
        request._payload_writer = self.open_writer(request)
        try:
            await self._write(request, web.Response(status=status, text=text))
        except Exception:  # The app's prepare signals run for this response too, and may raise.
            if not request._payload_writer.output_size:
                self.refuse(status, status.description)

    # Draining

    @property
    def activity(self) -> Activity:
        response = self.response
        if isinstance(response, web.WebSocketResponse) and response.prepared:
            return Activity.WEBSOCKET
        if (
            type(response) is not web.Response
            and response is not None
            and self.message.method == "GET"
            and response.content_type == "text/event-stream"
        ):
            return Activity.EVENT_STREAM
        return super().activity

    def describe(self) -> str:
        if self.task is None or self.task.done():
            return f"a connection from {self.peername}"
        return f"{self.message.method} {self.message.path.partition('?')[0]!r}"

    def close_websocket(self, code: int) -> None:
        websocket = self.response
        if isinstance(websocket, web.WebSocketResponse) and not websocket.closed:
            assert websocket._writer is not None
            # Not websocket.close(), which drops the socket without waiting for the client's
            # answer: a client that was still sending would get a reset, and report 1006.
            websocket._set_closed()
            websocket._close_code = code
            # Nor its writer's, which needs a task: the handler could return and close first.
            websocket._writer._closing = self._said_goodbye = True
            if self.transport is not None and not self.transport.is_closing():
                self.transport.write(b"\x88\x02" + code.to_bytes(2))
            self._time_left = WEBSOCKET_CLOSE_TIMEOUT

    def end_stream(self) -> None:
        self._ending_stream = self.activity is Activity.EVENT_STREAM
        self.cancel_handler()


class _Retired:
    transport = None

    def gather_if_bursting(self) -> None:
        pass

    async def _drain_helper(self) -> None:
        raise ConnectionResetError("The response has ended.")


_RETIRED: Any = _Retired()
