"""The route that summarises the prediction log for a chart."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydantic import BeforeValidator

from sensorserve.api.context import service_of
from sensorserve.api.errors import error_responses
from sensorserve.api.openapi import request_body
from sensorserve.api.routes.queries import Selected
from sensorserve.common.durations import parse_duration
from sensorserve.feedback.trend import MAX_RECORDS, Trend
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.serving.lab.service import in_thread

router = APIRouter(
    tags=["prediction log"], prefix="/models/{name}", responses=error_responses(404, 422)
)

_READER = ThreadPoolExecutor(1, "trend")  # Its own, so that no lab value waits behind a chart.
_TREND = {"content": request_body(Trend)["requestBody"]["content"]}
_Seconds = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=str)]


@router.get("/trend", responses={200: _TREND, **error_responses(503)})
async def get_trend(
    request: Request,
    selection: Selected,
    every: Annotated[_Seconds | None, Query(description="A bucket's width; by default 1h")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_RECORDS, description="Records read")] = MAX_RECORDS,
) -> Response:
    """Gives one asset's lowest and highest predictions, and worst quality, in buckets of time.

    Without `asset`, it is the asset `default`.
    """
    service = service_of(request)
    service.models.catalog.versions_of(selection.model)
    selection = replace(selection, asset=selection.asset or DEFAULT_ASSET)

    def read() -> Trend:
        from sensorserve.feedback.storage.trend import read_trend  # SQLAlchemy is slow to import.

        return read_trend(service.lab.store(), selection, 3600 if every is None else every, limit)

    trend = Trend([], None) if service.lab.has_no_file() else await in_thread(_READER, read)
    return Response(msgspec.json.encode(trend), media_type="application/json")
