"""uvicorn's HTTP protocol, made to take one request at a time within limits on memory and time.

The parser never gets more than one request. What a client sends ahead waits as plain bytes, and no
more is read until the answer has gone. So a client that pipelines meets TCP's own back-pressure.
"""

import contextlib
import math
from time import monotonic
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sensorserve.api.app import App
from sensorserve.api.errors import error_reply
from sensorserve.api.middleware import DECLINED
from sensorserve.api.request_log import RequestRecord
from sensorserve.server.heads import Head, known_heads, path_of, remember
from sensorserve.server.writer import AnswerWriter
from sensorserve.serving.admission import Reservation

MAX_HEADER_BYTES, MAX_HEADER_LINES = 64 * 1024, 256
HEADER_SECONDS = 10.0
_BLANK_LINE = b"\r\n\r\n"  # It ends a request's headers, and also a body in chunks.
_PROBE_SECONDS = 0.2
_NOTHING, _HEADERS, _BODY = range(3)  # What a connection is in the middle of reading.


class _Flow(FlowControl):
    stalled = False  # Bytes wait to be parsed, so ASGI's `receive` must not ask for more.

    def resume_reading(self) -> None:
        if not self.stalled:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Serves one client's requests through ASGI.

    It sets no timers, which are costly. The server calls `expire` once `expires` has passed.
    """

    flow: _Flow

    def __init__(self, app: App, **arguments: Any) -> None:
        super().__init__(**arguments)
        assert app.entrance is not None
        self.service, self.expires = app.entrance.service, math.inf
        self._prefix = app.prefix
        self._header_seconds = min(HEADER_SECONDS, app.settings.upload_seconds)
        self._unsent, self._read_ahead = Reservation(self.service.budget), 0
        self._data, self._at = b"", 0  # The latest read, and how much of it is parsed.
        self._reading, self._answering = _NOTHING, False
        self._body_left = 0  # Of a body whose length is declared.
        self._header_bytes = 0  # Parsed since a part of a request last ended.
        self._last_request = self._client_done = False
        self._last_head: Head | None = None  # The last that the parser saw, if it is repeatable.
        self._skipping_parser = False
        self.url, self.headers = b"", []

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow, self.writer = _Flow(transport), AnswerWriter(transport)
        self.expires = monotonic() + self._header_seconds

    def connection_lost(self, exc: Exception | None) -> None:
        self._data = b""
        super().connection_lost(exc)
        self._count_buffers()

    def data_received(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0
        self._parse()

    def _parse(self) -> None:
        data = self._data
        while self._at < len(data) and not self.transport.is_closing():
            if self._reading == _NOTHING and (self._answering or self.flow.write_paused):
                self.flow.stalled = True
                self.flow.pause_reading()
                self._count_buffers()
                return
            start = self._at
            if self._body_left:
                self._at = start + self._body_left
            else:
                self._at = self._end_of_piece(data, start)
                self._header_bytes += self._at - start
            self._feed(data[start : self._at])
            if self._header_bytes >= MAX_HEADER_BYTES or len(self.headers) > MAX_HEADER_LINES:
                limit = f"{MAX_HEADER_BYTES:,} bytes or {MAX_HEADER_LINES} lines"
                self.refuse(HTTPException(431, f"The headers are over the limit of {limit}."))
        self._data, self._at = b"", 0
        if self.flow.stalled and not self.transport.is_closing():
            self.flow.stalled = False
            self.flow.resume_reading()
            self._count_buffers()

    def _end_of_piece(self, data: bytes, start: int) -> int:
        """Returns how far the parser can go without passing the end of headers or chunks."""
        if start < 3 and self._reading != _NOTHING:
            return start + 1  # The blank line may have begun in the read before.
        end = min(len(data), start + MAX_HEADER_BYTES - self._header_bytes)
        found = data.find(_BLANK_LINE, max(0, start - 3), end)
        return end if found < 0 else found + len(_BLANK_LINE)

    def _feed(self, piece: bytes) -> None:
        if self._skipping_parser:
            self.on_body(piece)
            if not self._body_left:
                self._skipping_parser = False
                self.on_message_complete()
            return
        fresh = self._reading == _NOTHING
        if fresh and self._last_head and (head := known_heads.get(piece)):
            self.url, self.headers, self._skipping_parser = head.url, head.lines, True
            self._begin(head)
            return
        try:
            self.parser.feed_data(piece)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as stop:
            self._after_parser_stopped(stop)
        if fresh and self._reading == _BODY and self._last_head:
            remember(piece, self._last_head)

    def _after_parser_stopped(self, stop: Exception) -> None:
        """Declines an offer to upgrade, and refuses anything else.

        Java's client and `curl --http2` offer HTTP/2, and the parser then drops the body. So the
        headers are parsed again without the offer.
        """
        if isinstance(stop, httptools.HttpParserUpgrade):
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % each for each in self.headers if each[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
                self.parser.feed_data(b"\r\n".join(lines) + _BLANK_LINE)
                return
        self.refuse(HTTPException(400, "The request is not valid HTTP/1.1."))

    def on_message_begin(self) -> None:
        self._reading, self.expires = _HEADERS, monotonic() + self._header_seconds
        self.url, self.headers = b"", []

    def on_header(self, name: bytes, value: bytes) -> None:
        # The trailers of a body in chunks are dropped.
        if self._reading == _HEADERS and len(self.headers) <= MAX_HEADER_LINES:
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade() and len(self.headers) <= MAX_HEADER_LINES:
            head = Head(self.parser, self.url, self.headers, self._prefix)
            self._last_head = head if head.is_repeatable else None
            self._begin(head)

    def _begin(self, head: Head) -> None:
        self._reading, self._answering, self.expires = _BODY, True, math.inf
        self._body_left, self._header_bytes = head.body_bytes, 0
        self.begin_request(head)

    def begin_request(self, head: Head) -> None:
        """Starts the request's ASGI task."""
        super().on_message_begin()  # It builds the scope, which is put off until it is needed.
        self.url = head.url
        self.headers += head.lines
        self.expect_100_continue = head.headers.get(b"expect", b"").lower() == b"100-continue"
        self.scope[DECLINED] = True  # type: ignore[literal-required]
        super().on_headers_complete()
        self.cycle.transport = self.writer  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        if self._body_left:
            self._body_left -= len(body)
        self._header_bytes = 0
        self.take_body(body)

    def take_body(self, body: bytes) -> None:
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._reading == _BODY:
            self._reading, self._header_bytes = _NOTHING, 0
            if self._answering:
                self.end_request()
            else:
                self.expires = monotonic() + self.timeout_keep_alive

    def end_request(self) -> None:
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.writer.end_answer()
        self._answering = False
        if self._last_request or self._client_done:
            self.transport.close()
        elif self.flow.stalled:
            self.loop.call_soon(self._parse)  # Other connections get their turn first.
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()
        # The rest of a body that was refused early is read and dropped, for a short while.
        idle = self._reading == _NOTHING
        self.expires = monotonic() + (self.timeout_keep_alive if idle else self._header_seconds)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keeps the connection open for the answer to a whole request."""
        self._client_done, self.expires = True, monotonic() + _PROBE_SECONDS
        return self._answering and self._reading == _NOTHING

    def pause_writing(self) -> None:
        super().pause_writing()
        self._count_buffers()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._count_buffers()
        if self.flow.stalled:
            self.loop.call_soon(self._parse)

    def _count_buffers(self) -> None:
        unsent = self.transport.get_write_buffer_size() if self.flow.write_paused else 0
        self._unsent.set(unsent)
        self.service.budget.read_ahead += len(self._data) - self._read_ahead
        self._read_ahead = len(self._data)

    def shutdown(self) -> None:
        """Closes the connection, after the answer to any request that has begun."""
        self._last_request, self.deadline = True, 0
        if self.cycle is not None:
            self.cycle.keep_alive = False
        if not self._answering and self._reading != _HEADERS:
            self.transport.close()

    def expire(self) -> None:
        self.expires = math.inf
        if self._client_done and self._answering:
            self.expires = monotonic() + _PROBE_SECONDS
            if self.writer.client_has_left():
                self.transport.abort()
        elif self._reading == _HEADERS:
            message = f"The headers did not arrive within {self._header_seconds:g} s."
            self.refuse(HTTPException(408, message))
        else:
            self.transport.close()

    def refuse(self, error: HTTPException) -> None:
        """Answers a request that cannot be read to its end, and closes the connection."""
        begun = self.cycle is not None and self.cycle.scope["headers"] is self.headers
        if not (begun and self.cycle.response_started) and not self.transport.is_closing():
            path = path_of(self.url, self._prefix)
            reply, record = error_reply(path, error), RequestRecord("-", path, dict(self.headers))
            self.writer.send_reply(reply, self.server_state.default_headers, record.id, last=True)
            record.finish(self.service, "other", reply.status)
        self.transport.close()
