"""Writes a connection's responses in few system calls. Each costs as much as a prediction."""

import asyncio
import socket
from functools import lru_cache

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from sensorserve.api.errors import CONNECTION_CLOSE, Reply
from sensorserve.codecs.codec import HeaderLines

_Line = tuple[bytes, bytes]
_RESPONSE = b"%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"


@lru_cache(16)
def _encode_head(status: int, headers: HeaderLines, last: bool, *common: _Line) -> bytes:
    merged = dict([*common, *headers, *[CONNECTION_CLOSE] * last])
    return STATUS_LINE[status] + b"".join(b"%s: %s\r\n" % line for line in merged.items())


class ResponseWriter:
    """Stands in for uvicorn's transport, and sends a response's head and body in one write."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._head: bytes | None = None  # None until it is written, and empty once it is sent.
        self._first_byte_sent = False

    def write(self, data: bytes) -> None:
        """Holds back a response's head, and sends it with the first part of the body."""
        if self._head is not None:
            self._send(self._head + data)
            self._head = b""
        elif data.startswith(b"HTTP/1.1 100"):  # The real head is still to come.
            self._send(data)
        else:
            self._head = data

    def end_response(self) -> None:
        """Sends a head that no body followed, and gets ready for the next response."""
        if self._head:
            self._send(self._head)
        self._head = None

    def close(self) -> None:
        """Sends any head that is held back, and closes the connection."""
        self.end_response()
        self._transport.close()

    def send_reply(self, reply: Reply, common: list[_Line], request_id: bytes, last: bool) -> None:
        """Sends a whole response without ASGI. `common` holds uvicorn's Date header."""
        status, headers, body = reply
        head = _encode_head(status, headers, last, *common)
        self._send(_RESPONSE % (head, request_id, len(body), body))

    def client_has_left(self) -> bool:
        """Returns whether the client has closed its socket, and not only its sending side.

        A closed socket answers any data with a reset, which a later call sees. Every response
        begins with an H, so that byte is sent early as the probe.
        """
        if self._head != b"" and not self._first_byte_sent:
            self._send(b"H")
            self._first_byte_sent = True
        connection = self._transport.get_extra_info("socket")
        return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _send(self, data: bytes) -> None:
        if not self.is_closing():
            self._transport.write(data[1:] if self._first_byte_sent else data)
        self._first_byte_sent = False
