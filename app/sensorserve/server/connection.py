"""uvicorn's HTTP protocol, with limits on a request's headers, and one write for an answer."""

import asyncio
import json
import sys
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from sensorserve.api.context import ARRIVED

MAX_HEADER_BYTES = 64 * 1024
HEADER_SECONDS = 10.0


class _JoinedWrites:
    """Holds an answer's head until its body comes. A system call costs as much as a prediction."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._head: bytes | None = None  # None until it comes, and empty once it has gone.

    def write(self, data: bytes) -> None:
        if self._head is None and not data.startswith(b"HTTP/1.1 100"):
            self._head = data
        elif self._head:
            self._transport.write(self._head + data)
            self._head = b""
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._transport.write(self._head or b"")
        self._transport.close()


class LimitedProtocol(HttpToolsProtocol):
    """Headers that arrive in one piece, as nearly all do, cost no timer."""

    header_seconds = HEADER_SECONDS
    closing = False
    _data = b""
    _in_headers = False
    _unfinished_bytes = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        continues, self._data = self._in_headers, data
        super().data_received(data)
        self._data = b""
        if self._in_headers:
            # The piece in which they began may be mostly an earlier request's body.
            self._unfinished_bytes += len(data) * (continues or self.cycle is None)
            if self._unfinished_bytes > MAX_HEADER_BYTES:
                self._refuse(431, f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")
        self.after_data()

    def after_data(self) -> None:
        if not self._in_headers and self.cycle is not None and not self.cycle.response_complete:
            self.cycle.scope[ARRIVED] = not self.cycle.more_body  # type: ignore[literal-required]
            return
        if self._timer is None:  # For the rest of the headers, or of a body that was refused.
            self._start_timer()

    def on_message_begin(self) -> None:
        self._in_headers, self._unfinished_bytes = True, 0
        super().on_message_begin()

    def end_headers(self) -> None:
        self._in_headers = False
        if self._timer is not None:
            self._stop_timer()

    def on_headers_complete(self) -> None:
        self.end_headers()
        super().on_headers_complete()
        if self.cycle and self.cycle.scope is self.scope and self.scope["method"] != "HEAD":
            self.cycle.transport = _JoinedWrites(self.transport)  # type: ignore[assignment]

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """Declines any upgrade, and parses the request again without it.

        Java's client and `curl --http2` offer HTTP/2 this way, and the parser then drops the body.
        """
        stop = sys.exception()
        assert isinstance(stop, httptools.HttpParserUpgrade)
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._data = b"\r\n".join([*lines, b"", self._data[stop.args[0] :]])
        super().data_received(self._data)

    def shutdown(self) -> None:
        self.closing = True
        if self._in_headers:
            self.deadline = time.monotonic()  # It is answered, and then closed.
        else:
            super().shutdown()

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(self.header_seconds, self._expire)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        if self._in_headers:
            self._refuse(408, f"The headers did not arrive within {self.header_seconds:g} s.")
        self.transport.close()

    def _refuse(self, status: int, detail: str) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            body = json.dumps({"detail": detail}).encode()
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close"
            self.transport.write(STATUS_LINE[status] + head % len(body) + b"\r\n\r\n" + body)
        self.transport.close()
