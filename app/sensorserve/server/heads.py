"""A request's line and headers, parsed; and a memory of recent ones.

A client that keeps its connection open sends the same bytes for them again and again, apart from a
few different lengths. Parsing them costs a quarter of a one-row prediction, so it is done once.
"""

import httptools

from sensorserve.api.context import without_prefix

_MOST_HEADS, _LONGEST_HEAD = 256, 2048


class Head:
    """A request's line and headers. Requests share it, so nothing may change it."""

    __slots__ = (
        "body_bytes",
        "headers",
        "is_plain_post",
        "is_repeatable",
        "keep_alive",
        "lines",
        "path",
        "url",
    )

    def __init__(
        self,
        parser: httptools.HttpRequestParser,
        url: bytes,
        lines: list[tuple[bytes, bytes]],
        prefix: str,
    ) -> None:
        self.url, self.path = url, path_of(url, prefix)
        self.lines, self.headers = lines, dict(lines)
        self.body_bytes = int(self.headers.get(b"content-length", 0))
        self.is_plain_post = parser.get_method() == b"POST" and b"?" not in url
        self.keep_alive = parser.get_http_version() == "1.1" and parser.should_keep_alive()
        # uvicorn asks the parser for the method, the version and keep-alive. So a remembered head
        # may stand in only after a parsed one that is alike in those.
        self.is_repeatable = self.is_plain_post and self.keep_alive and self.body_bytes > 0


known_heads: dict[bytes, Head] = {}  # By their bytes.


def remember(text: bytes, head: Head) -> None:
    if len(known_heads) >= _MOST_HEADS:
        known_heads.clear()
    if len(text) <= _LONGEST_HEAD:
        known_heads[text] = head


def path_of(url: bytes, prefix: str) -> str:
    """Returns the path, without the query or the proxy's prefix."""
    return without_prefix(url.partition(b"?")[0].decode("latin-1"), prefix)
