"""The routes that write and list the prediction log."""

from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, BeforeValidator, Field

from sensorserve.api.context import RequestContext, service_of
from sensorserve.api.errors import error_responses
from sensorserve.api.openapi import request_body, write_route
from sensorserve.api.routes.queries import Selected
from sensorserve.codecs.lab import RecordRequest, parse_records
from sensorserve.common.durations import parse_duration
from sensorserve.feedback.observation import MAX_NAME, microseconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage.location import StoreError


class Recorded(BaseModel):
    """How many of the records were stored."""

    stored: int
    duplicates: int = Field(description="Ignored: their asset had a record for that time")


_MaxAssets = Annotated[int, msgspec.Meta(description="With `latest`: the limit on assets")]


class RecordListing(msgspec.Struct):
    """One page of records, the newest first. Give `next` as `after` for the next page."""

    records: list[Record]
    next: str | None
    max_assets: _MaxAssets | msgspec.UnsetType = msgspec.UNSET


router = APIRouter(
    tags=["prediction log"], prefix="/models/{name}", responses=error_responses(404, 422)
)

_Seconds = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=str)]
_LISTING = {"content": request_body(RecordListing)["requestBody"]["content"]}
_POSITION = rf"^-?[0-9]{{1,18}}_[^\x00-\x1f]{{0,{MAX_NAME}}}$"


@router.post("/predictions", **write_route(RecordRequest))
async def record_predictions(request: Request, name: str) -> Recorded:
    """Stores predictions that were served, with their readings. `sensorserve stream` calls it."""
    context = RequestContext(request)
    model = context.service.models.catalog.versions_of(name)
    zone = context.service.settings.zone_or(model.described.card.time_zone)
    parse = partial(parse_records, await context.read_body(), model, zone)
    records = await context.in_thread(parse)
    stored = await context.service.prediction_log.add(name, records)
    with suppress(StoreError):  # The records are stored, and the journal tries again by itself.
        await context.service.journal.describe(name, model)
    return Recorded(stored=stored, duplicates=len(records) - stored)


@router.get("/predictions", responses={200: _LISTING, **error_responses(503)})
async def list_predictions(
    request: Request,
    selection: Selected,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=_POSITION)] = None,
    latest: Annotated[bool, Query(description="Only each asset's newest, on one page")] = False,
    every: Annotated[_Seconds | None, Query(description="Only the last of each 10m, say")] = None,
) -> Response:
    """Lists the records of the prediction log, the newest first."""
    service = service_of(request)
    service.models.catalog.versions_of(selection.model)
    read = service.log_listings.read
    position = (int(after.partition("_")[0]), after.partition("_")[2]) if after else None
    if every and not selection.asset:
        fault = {"loc": ["query", "every"], "msg": "every needs an asset", "type": "value_error"}
        raise RequestValidationError([fault])
    if latest:
        records = await read(lambda log: log.latest(selection))
    elif every:
        records = await read(lambda log: log.thinned(selection, position, every, limit + 1))
    else:
        records = await read(lambda log: log.page(selection, position, limit + 1))
    listing = RecordListing(records, next=None)
    if latest:
        listing.max_assets = service.settings.max_assets
    elif len(records) > limit:
        records.pop()
        listing.next = f"{microseconds(records[-1].time)}_{records[-1].asset}"
    return Response(msgspec.json.encode(listing), media_type="application/json")
