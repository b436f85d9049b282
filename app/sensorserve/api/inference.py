"""Serves a prediction route in any codec: read the body, decode, infer, encode and send."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from sensorserve.api.context import MODEL_KEY, RequestContext
from sensorserve.api.errors import Reply
from sensorserve.codecs.codec import LARGE_BYTES, Codec, Encoded, HeaderLines
from sensorserve.codecs.predict_json import PredictRequest
from sensorserve.errors import InvalidError
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.requests.budget import REQUEST_BYTES

_MAX_BUFFERED_BYTES = 4 * 2**20  # A longer response is streamed, with no Content-Length.

# The codec of each endpoint that only calls `serve_prediction`. The fast path serves these too.
FAST_PATH_CODECS: dict[Callable[..., Any], Codec] = {}


async def serve_prediction(
    http: Request,
    injected: Response,
    codec: Codec,
    name: str | None = None,
    version: str | None = None,
) -> Response:
    """Returns the response, with any headers that a user's dependencies have set on `injected`."""
    context = RequestContext(http)
    service = context.service
    model = http.scope[MODEL_KEY] = await service.models.find(name, version)
    request = await _decode(context, codec, model)
    for field in PredictRequest.__struct_fields__:
        if field in http.query_params:
            raise InvalidError((field,), "misplaced", f"{field} belongs in the body, not the query")
    work = service.admission.infer(model, request, context.reservation)
    result = await (work if model.runs_inline(request) else context.cancel_on_disconnect(work))
    # Frees the readings, so that a client that reads slowly holds only the result in memory.
    request.readings, request.history = np.empty((0, 0)), None
    context.reservation.set(REQUEST_BYTES + result.nbytes)
    response = await _response(context, codec.encode(model, request, result))
    response.raw_headers += injected.raw_headers
    return response


async def _decode(context: RequestContext, codec: Codec, model: ServedModel) -> InferenceRequest:
    body, headers = await context.read_body(model=model), context.headers
    max_rows = model.row_limit(context.service.settings.max_rows)
    decode = partial(codec.decode, body, headers, model, max_rows)
    return await context.in_thread(decode) if codec.is_slow_to_decode(body, headers) else decode()


async def _response(context: RequestContext, encoded: Encoded) -> Response:
    """Encodes up to `_MAX_BUFFERED_BYTES` now, if there is room, and streams the rest."""
    headers, remaining, parts, size = encoded[0], iter(encoded[1]), [], 0
    memory, length = context.reservation, HeaderLines()
    for part in remaining:
        memory.set(memory.held + len(part))
        parts.append(part)
        if (size := size + len(part)) > LARGE_BYTES:
            if size > _MAX_BUFFERED_BYTES or memory.budget.is_full:
                break
            await asyncio.sleep(0)
    else:
        length = ((b"content-length", b"%d" % size),)
    if size <= LARGE_BYTES:
        return Reply(200, headers, b"".join(parts)).as_response()
    seconds = context.service.settings.upload_seconds
    return _StreamedResponse(length + headers, chain(parts, remaining), seconds)


class _StreamedResponse(Response):
    """Sends each part once the client has read the last, within one time limit for them all."""

    def __init__(self, headers: HeaderLines, parts: Iterator[bytes], seconds: float) -> None:
        super().__init__()
        self.raw_headers, self._parts, self._seconds = list(headers), parts, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with asyncio.timeout(self._seconds):
                for part in self._parts:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    await asyncio.sleep(0)
                await send({"type": "http.response.body", "body": b""})
        except TimeoutError:
            return  # The server closes a connection whose response is unfinished.
        if self.background is not None:
            await self.background()
