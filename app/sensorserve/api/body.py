"""Reads a request's body, up to a limit."""

from fastapi import Request

from sensorserve.api.errors import TooLargeError


async def read_body(request: Request, limit: int) -> bytes:
    """Refuses by the declared length if there is one, else as soon as the limit is passed."""
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                break
        else:
            return b"".join(chunks)
    raise TooLargeError(
        f"The body is over the limit of {limit:,} bytes. "
        "Send fewer rows at a time, or raise SENSORSERVE_MAX_BODY_BYTES."
    )
