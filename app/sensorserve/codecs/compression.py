"""Undoes a request's Content-Encoding."""

import zlib

from sensorserve.errors import InvalidError, TooLargeError, UnsupportedError

_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in _WINDOWS:
        raise UnsupportedError("The Content-Encoding must be gzip or deflate, or absent.")
    reader = zlib.decompressobj(_WINDOWS[encoding])
    try:
        body = reader.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidError((), "encoding", f"The body does not decompress: {error}") from None
    if len(body) > limit:
        raise too_large(limit)
    if not reader.eof or reader.unused_data:
        raise InvalidError((), "encoding", "The body is not one whole compressed stream")
    return body


def too_large(limit: int) -> TooLargeError:
    return TooLargeError(
        f"The body is over the limit of {limit:,} bytes. "
        "Send fewer rows at a time, or raise SENSORSERVE_MAX_BODY_BYTES."
    )
