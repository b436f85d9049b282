"""Writes a connection's answers, in as few system calls as it can."""

import asyncio
import socket
from functools import lru_cache

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from sensorserve.api.errors import CLOSE, Reply
from sensorserve.codecs.codec import HeaderLines

Header = tuple[bytes, bytes]
_ANSWER = b"%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"


@lru_cache(16)
def _head(status: int, own: HeaderLines, last: bool, *usual: Header) -> bytes:
    headers = dict([*usual, *own, *[CLOSE] * last])
    return STATUS_LINE[status] + b"".join(b"%s: %s\r\n" % each for each in headers.items())


class AnswerWriter:
    """Stands in for the transport, and holds an answer's head back until its body comes.

    A system call costs as much as a prediction.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._head: bytes | None = None  # None until it comes, and empty once it has gone.
        self._first_byte_sent = False

    def write(self, data: bytes) -> None:
        if self._head is not None:
            self._send(self._head + data)
            self._head = b""
        elif data.startswith(b"HTTP/1.1 100"):  # The real head is still to come.
            self._send(data)
        else:
            self._head = data

    def end_answer(self) -> None:
        if self._head:
            self._send(self._head)
        self._head = None

    def close(self) -> None:
        self.end_answer()
        self._transport.close()

    def send_reply(self, reply: Reply, usual: list[Header], request_id: bytes, last: bool) -> None:
        """Writes a whole answer that does not come through ASGI. `usual` has the date."""
        status, headers, body = reply
        head = _head(status, headers, last, *usual)
        self._send(_ANSWER % (head, request_id, len(body), body))

    def client_has_left(self) -> bool:
        """Tells a client that has closed its socket from one that has only finished sending.

        The first kind answers any data with a reset, which a later call sees. Every answer begins
        with an H, so that is sent ahead.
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
