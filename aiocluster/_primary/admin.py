"""The admin address: /livez, /readyz and /metrics. Nothing here changes anything."""

import socket
from http import HTTPStatus

from .._log import log
from .._os.listeners import Listeners
from . import metrics
from .primary import Primary
from .service import Service

MAX_HEAD_BYTES = 8192


class Admin(Service):
    def __init__(self, listeners: Listeners, primary: Primary) -> None:
        super().__init__(listeners)
        self._primary = primary

    async def serve(self, client: socket.socket) -> None:
        head = await self.read_until(client, b"\r\n\r\n", MAX_HEAD_BYTES)
        try:
            status, text = await self._answer(head)
        except Exception:
            log.exception("The metrics could not be written.")
            status, text = 500, "The log says why.\n"
        body = text.encode()
        lines = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\n"
            "Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
        )
        await self.write(client, lines.encode() + (b"" if head.startswith(b"HEAD ") else body))
        await self.let_it_finish(client)

    async def _answer(self, head: bytes) -> tuple[int, str]:
        words = head.partition(b"\r\n")[0].split(b" ")
        if len(head) > MAX_HEAD_BYTES:
            return 431, "The request's head is too large.\n"
        if len(words) != 3 or not words[2].startswith(b"HTTP/1."):
            return 400, "The request is malformed.\n"
        if words[0] not in (b"GET", b"HEAD"):
            return 405, "This address is read-only.\n"
        match words[1].partition(b"?")[0].rstrip(b"/"):
            case b"/livez":
                return 200, "ok\n"
            case b"/readyz":
                why_not = self._primary.why_not_ready
                return (503, f"{why_not}\n") if why_not else (200, "ok\n")
            case b"/metrics":
                return 200, await metrics.scrape(self._primary)
        return 404, "There are /livez, /readyz and /metrics.\n"
