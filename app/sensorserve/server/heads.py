"""A request's head, which is its request line and headers, and a cache of parsed heads.

A keep-alive client sends the same head again and again, apart from a few different lengths.
Parsing it costs a quarter of a one-row prediction, so it is done once.
"""

from httptools import HttpRequestParser

from sensorserve.api.context import without_prefix

_MAX_HEADS, _MAX_HEAD_BYTES = 256, 2048


class Head:
    """A parsed request line and headers. Requests share it, so it must not be changed."""

    __slots__ = ("body_bytes", "headers", "is_plain_post", "keep_alive", "lines", "path", "url")

    def __init__(
        self, parser: HttpRequestParser, url: bytes, lines: list[tuple[bytes, bytes]], prefix: str
    ) -> None:
        self.url, self.path = url, path_of(url, prefix)
        self.lines, self.headers = lines, dict(lines)
        self.body_bytes = int(self.headers.get(b"content-length", 0))
        self.is_plain_post = parser.get_method() == b"POST" and b"?" not in url
        self.keep_alive = parser.get_http_version() == "1.1" and parser.should_keep_alive()


head_cache: dict[bytes, Head] = {}  # Keyed by the head's exact bytes.


def cache_head(text: bytes, head: Head) -> None:
    """Caches a head unless it is long. A full cache is emptied first."""
    if len(head_cache) >= _MAX_HEADS:
        head_cache.clear()
    if len(text) <= _MAX_HEAD_BYTES:
        head_cache[text] = head


def path_of(url: bytes, prefix: str) -> str:
    """Returns the path, without the query or the proxy's prefix."""
    return without_prefix(url.partition(b"?")[0].decode("latin-1"), prefix)
