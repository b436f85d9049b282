"""The HTTP protocol that offers requests to the short cut before it starts an ASGI task."""

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from sensorserve.api.fast_path import FastPath
from sensorserve.server.protocol import LimitedProtocol

_ANSWER = b"%s%s%scontent-length: %d\r\ncontent-type: application/json\r\n\r\n%s"


class ExpressProtocol(LimitedProtocol):
    """It holds a likely request back until its body is parsed, or else hands it on unchanged."""

    express: FastPath
    _held: dict[bytes, bytes] | None = None  # That request's headers.
    _body = b""
    _unanswered = False

    def on_message_begin(self) -> None:
        if self._unanswered:  # Pipelined answers must keep their order.
            self.express.finish()
            self._unset_keepalive_if_required()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        parser, headers = self.parser, dict(self.headers)
        if (
            self.express.may_take(self.url, headers)
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and (self.cycle is None or self.cycle.response_complete)
            and not (self.flow.write_paused or self.closing)
        ):
            self._held, self._body = headers, b""
            self.end_headers()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._held is None:
            super().on_body(body)
        else:
            self._body += body

    def on_message_complete(self) -> None:
        if self._held is not None:
            if self.express.take(self.url, self._held, self._body, self._respond):
                self._held, self._unanswered = None, True
                return
            self._hand_on()
        super().on_message_complete()

    def after_data(self) -> None:
        if self._held is not None:  # The rest of its body is still on its way.
            self._hand_on()
        if not self._unanswered:
            super().after_data()

    def shutdown(self) -> None:
        if self._unanswered:
            self.express.finish()
        super().shutdown()

    def _hand_on(self) -> None:
        self._held = None
        super().on_headers_complete()
        super().on_body(self._body)

    def _respond(self, status: int, lines: bytes, body: bytes) -> None:
        self._unanswered = False
        if not self.transport.is_closing():
            usual = b"".join([b"%s: %s\r\n" % each for each in self.server_state.default_headers])
            self.transport.write(_ANSWER % (STATUS_LINE[status], usual, lines, len(body), body))
            self.on_response_complete()
