"""uvicorn's HTTP protocol, made to take one request at a time within limits on memory and time.

The parser never gets more than one request. Pipelined requests wait as unparsed bytes, and reading
pauses until the response has been sent, so TCP's own back-pressure slows the client.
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
from sensorserve.api.middleware import DECLINED_KEY
from sensorserve.api.request_log import RequestTracker
from sensorserve.server.heads import Head, cache_head, head_cache, path_of
from sensorserve.server.writer import ResponseWriter
from sensorserve.serving.requests.budget import Reservation

_MAX_HEADER_BYTES, _MAX_HEADER_LINES = 64 * 1024, 256
_HEADER_SECONDS = 10.0
_BLANK_LINE = b"\r\n\r\n"  # It ends a request's headers, and also a chunked body.
_PROBE_SECONDS = 0.2  # How often a half-closed connection is checked for a reset.
_IDLE, _HEADERS, _BODY = range(3)  # Which part of a request is being read.


class _FlowControl(FlowControl):
    stalled = False  # Bytes wait to be parsed, so ASGI's `receive` must not ask for more.

    def resume_reading(self) -> None:
        if not self.stalled:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Serves one client's requests through ASGI.

    Timers are costly, so it sets none. The server calls `expire` once `expires` has passed.
    """

    flow: _FlowControl
    # These two and `begin_request` hand a request to ASGI. FastConnection overrides all three.
    receive_body = HttpToolsProtocol.on_body
    end_request = HttpToolsProtocol.on_message_complete

    def __init__(self, app: App, **arguments: Any) -> None:
        super().__init__(**arguments)
        assert app.request_middleware is not None
        self.service, self.expires = app.request_middleware.service, math.inf
        self._prefix = app.prefix
        self._header_seconds = min(_HEADER_SECONDS, app.settings.upload_seconds)
        self._unsent, self._read_ahead = Reservation(self.service.budget), 0
        self._data, self._parsed = b"", 0  # The latest read, and how much of it is parsed.
        self._reading, self._responding = _IDLE, False
        self._body_left = 0  # Of a body whose length is declared.
        self._header_bytes = 0  # Parsed since a part of a request last ended.
        self._must_close = self._half_closed = False
        self._last_head: Head | None = None  # The last that the parser saw, if it is cacheable.
        self._head_was_cached = False
        self.url, self.headers = b"", []

    def connection_made(self, transport: Any) -> None:
        """Installs our flow control and writer, and sets a deadline for the first headers."""
        super().connection_made(transport)
        self.flow, self.writer = _FlowControl(transport), ResponseWriter(transport)
        self.expires = monotonic() + self._header_seconds

    def connection_lost(self, exc: Exception | None) -> None:
        """Returns the connection's buffers to the memory budget, after uvicorn's clean-up."""
        self._data = b""
        super().connection_lost(exc)
        self._count_buffers()

    def data_received(self, data: bytes) -> None:
        """Buffers the bytes and parses them one request at a time; uvicorn would parse them all."""
        self._data, self._parsed = self._data[self._parsed :] + data, 0
        self._parse()

    def _parse(self) -> None:
        """Parses the buffer a piece at a time, and stalls at a request that must wait its turn."""
        data = self._data
        while self._parsed < len(data) and not self.transport.is_closing():
            if self._reading == _IDLE and (self._responding or self.flow.write_paused):
                self.flow.stalled = True
                self.flow.pause_reading()
                self._count_buffers()
                return
            start = self._parsed
            if self._body_left:
                self._parsed = start + self._body_left
            else:
                self._parsed = self._end_of_piece(data, start)
                self._header_bytes += self._parsed - start
            self._feed(data[start : self._parsed])
            if self._header_bytes >= _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADER_LINES:
                limit = f"{_MAX_HEADER_BYTES:,} bytes or {_MAX_HEADER_LINES} lines"
                self._refuse(HTTPException(431, f"The headers are over the limit of {limit}."))
        self._data, self._parsed = b"", 0
        if self.flow.stalled and not self.transport.is_closing():
            self.flow.stalled = False
            self.flow.resume_reading()
            self._count_buffers()

    def _end_of_piece(self, data: bytes, start: int) -> int:
        """Returns how far the parser can go without passing the end of headers or chunks."""
        if start < 3 and self._reading != _IDLE:
            return start + 1  # The blank line may have begun in the read before.
        end = min(len(data), start + _MAX_HEADER_BYTES - self._header_bytes)
        index = data.find(_BLANK_LINE, max(0, start - 3), end)
        return end if index < 0 else index + len(_BLANK_LINE)

    def _feed(self, piece: bytes) -> None:
        """Gives a piece to the parser, unless the request's head is in the cache."""
        if self._head_was_cached:
            self.on_body(piece)
            if not self._body_left:
                self._head_was_cached = False
                self.on_message_complete()
            return
        at_start = self._reading == _IDLE
        if at_start and self._last_head and (head := head_cache.get(piece)):
            self.url, self.headers, self._head_was_cached = head.url, head.lines, True
            self._begin(head)
            return
        try:
            self.parser.feed_data(piece)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as stop:
            self._after_parser_stopped(stop)
        if at_start and self._reading == _BODY and self._last_head:
            cache_head(piece, self._last_head)

    def _after_parser_stopped(self, stop: Exception) -> None:
        """Ignores an Upgrade header, and responds with 400 to any other parser error.

        Java's client and `curl --http2` offer HTTP/2, and the parser then drops the body. So the
        headers are parsed again without the offer.
        """
        if isinstance(stop, httptools.HttpParserUpgrade):
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % line for line in self.headers if line[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
                self.parser.feed_data(b"\r\n".join(lines) + _BLANK_LINE)
                return
        self._refuse(HTTPException(400, "The request is not valid HTTP/1.1."))

    def on_message_begin(self) -> None:
        """Sets the headers' deadline, and leaves building the ASGI scope to `begin_request`."""
        self._reading, self.expires = _HEADERS, monotonic() + self._header_seconds
        self.url, self.headers = b"", []

    def on_header(self, name: bytes, value: bytes) -> None:
        """Collects a header, up to the limit on lines. Trailers of a chunked body are dropped."""
        if self._reading == _HEADERS and len(self.headers) <= _MAX_HEADER_LINES:
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        """Begins the request, unless it asks for an upgrade or has too many headers."""
        if not self.parser.should_upgrade() and len(self.headers) <= _MAX_HEADER_LINES:
            head = Head(self.parser, self.url, self.headers, self._prefix)
            # uvicorn asks the parser for the method, the HTTP version and keep-alive. So a cached
            # head can be used only after a parsed one that is the same in all three.
            is_cacheable = head.is_plain_post and head.keep_alive and head.body_bytes > 0
            self._last_head = head if is_cacheable else None
            self._begin(head)

    def _begin(self, head: Head) -> None:
        self._reading, self._responding, self.expires = _BODY, True, math.inf
        self._body_left, self._header_bytes = head.body_bytes, 0
        self.begin_request(head)

    def begin_request(self, head: Head) -> None:
        """Starts the request's ASGI task."""
        super().on_message_begin()  # It builds the ASGI scope, which the fast path does not need.
        self.url = head.url
        self.headers += head.lines
        self.expect_100_continue = head.headers.get(b"expect", b"").lower() == b"100-continue"
        self.scope[DECLINED_KEY] = True  # type: ignore[literal-required]
        super().on_headers_complete()
        self.cycle.transport = self.writer  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        """Counts down the declared length, and passes the chunk on."""
        if self._body_left:
            self._body_left -= len(body)
        self._header_bytes = 0
        self.receive_body(body)

    def on_message_complete(self) -> None:
        """Ends the request, or starts the idle timeout if it has been answered already."""
        if self._reading == _BODY:
            self._reading, self._header_bytes = _IDLE, 0
            if self._responding:
                self.end_request()
            else:
                self.expires = monotonic() + self.timeout_keep_alive

    def on_response_complete(self) -> None:
        """Closes the connection, or goes on to the next request and sets its deadline."""
        self.writer.end_response()
        self._responding = False
        if self._must_close or self._half_closed:
            self.transport.close()
        elif self.flow.stalled:
            self.loop.call_soon(self._parse)  # Other connections get their turn first.
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()
        # The rest of a body that was refused early is read and discarded, for a short while.
        idle = self._reading == _IDLE
        self.expires = monotonic() + (self.timeout_keep_alive if idle else self._header_seconds)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keeps a half-closed connection open until a complete request has had its response."""
        self._half_closed, self.expires = True, monotonic() + _PROBE_SECONDS
        return self._responding and self._reading == _IDLE

    def pause_writing(self) -> None:
        """Pauses as uvicorn does, and counts the unsent bytes against the memory budget."""
        super().pause_writing()
        self._count_buffers()

    def resume_writing(self) -> None:
        """Resumes as uvicorn does, updates the memory budget, and parses any pipelined request."""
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
        """Closes the connection, after the response to any request that has begun."""
        self._must_close, self.deadline = True, 0  # uvicorn ends keep-alive after its `deadline`.
        if self.cycle is not None:
            self.cycle.keep_alive = False
        if not self._responding and self._reading != _HEADERS:
            self.transport.close()

    def expire(self) -> None:
        """Probes a half-closed client, responds with 408 to slow headers, or closes if idle."""
        self.expires = math.inf
        if self._half_closed and self._responding:
            self.expires = monotonic() + _PROBE_SECONDS
            if self.writer.client_has_left():
                self.transport.abort()
        elif self._reading == _HEADERS:
            message = f"The headers did not arrive within {self._header_seconds:g} s."
            self._refuse(HTTPException(408, message))
        else:
            self.transport.close()

    def _refuse(self, error: HTTPException) -> None:
        """Responds to a request that cannot be read to its end, and closes the connection."""
        begun = self.cycle is not None and self.cycle.scope["headers"] is self.headers
        if not (begun and self.cycle.response_started) and not self.transport.is_closing():
            path = path_of(self.url, self._prefix)
            reply, tracker = error_reply(path, error), RequestTracker("-", path, dict(self.headers))
            self.writer.send_reply(reply, self.server_state.default_headers, tracker.id, last=True)
            tracker.finish(self.service, "other", reply.status)
        self.transport.close()
