"""Decompresses a request's body."""

import zlib

from sensorserve.errors import InvalidError, TooLargeError, UnsupportedError

_WBITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    """Decompresses a gzip or deflate body, and stops as soon as it passes `limit` bytes."""
    if encoding not in _WBITS:
        raise UnsupportedError("The Content-Encoding must be gzip or deflate, or absent.")
    stream = zlib.decompressobj(_WBITS[encoding])
    try:
        body = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidError((), "encoding", f"The body does not decompress: {error}") from None
    if len(body) > limit:
        raise too_large(limit)
    if not stream.eof or stream.unused_data:
        raise InvalidError((), "encoding", "The body is not one whole compressed stream")
    return body


def too_large(limit: int) -> TooLargeError:
    """Returns the error for a body of more than `limit` bytes."""
    return TooLargeError(
        f"The body is over the limit of {limit:,} bytes. "
        "Send fewer rows at a time, or raise SENSORSERVE_MAX_BODY_BYTES."
    )
