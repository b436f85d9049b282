"""The routes that store and list the predictions that were served."""

from datetime import datetime
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, BeforeValidator, Field

from sensorserve.api.access import require_write_access
from sensorserve.api.context import RequestContext, service_of
from sensorserve.api.errors import WITH_A_BODY, documented
from sensorserve.api.openapi import body_of
from sensorserve.api.routes.queries import Asset, End, Start, bad_query
from sensorserve.codecs.lab import RecordRequest, parse_records
from sensorserve.common.durations import parse_duration
from sensorserve.feedback.observation import MAX_NAME, Selection, microseconds
from sensorserve.feedback.prediction_record import Values
from sensorserve.inference.result import FlagCode, Quality


class Recorded(BaseModel):
    stored: int
    duplicates: int = Field(description="Their assets had a record for that time, which stands")


class ServedFlag(BaseModel):
    input: str | None
    code: FlagCode


class Served(BaseModel):
    asset: str
    time: datetime
    period: float = Field(description="Seconds until the next was due")
    version: str | None
    features: Values
    predictions: Values
    lower: Values
    upper: Values
    quality: Quality
    flags: list[ServedFlag]
    running: bool
    reason: str | None


class ServedListing(BaseModel):
    records: list[Served] = Field(description="The newest first")
    next: str | None = Field(description="Give it as `after` for the next page")


router = APIRouter(tags=["record"], prefix="/models/{name}", responses=documented(404, 422))

_Seconds = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=str)]
_POSITION = rf"^-?[0-9]{{1,18}}_[^\x00-\x1f]{{0,{MAX_NAME}}}$"


@router.post(
    "/predictions",
    dependencies=[Depends(require_write_access)],
    responses=documented(403, 409, *WITH_A_BODY),
    openapi_extra=body_of(RecordRequest),
)
async def record_predictions(request: Request, name: str) -> Recorded:
    """Stores predictions that were served, with their readings. `sensorserve stream` calls it."""
    context = RequestContext(request)
    model = context.service.catalog.versions_of(name)
    records = await context.in_thread(partial(parse_records, await context.read_body(), model))
    stored = await context.service.records.add(name, records)
    return Recorded(stored=stored, duplicates=len(records) - stored)


@router.get("/predictions", response_model=ServedListing, responses=documented(503))
async def list_predictions(
    request: Request,
    name: str,
    asset: Asset = None,
    start: Start = None,
    end: End = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=_POSITION)] = None,
    latest: Annotated[bool, Query(description="Only each asset's newest, on one page")] = False,
    every: Annotated[_Seconds | None, Query(description="Only the last of each 10m, say")] = None,
) -> Response:
    """Lists the recorded predictions, the newest first."""
    service = service_of(request)
    service.catalog.versions_of(name)
    selection, following = Selection(name, asset or None, start, end), None
    position = (int(after.partition("_")[0]), after.partition("_")[2]) if after else None
    if every and not asset:
        raise bad_query("every", "every needs an asset")
    if latest:
        found = await service.records.read(lambda store: store.latest(selection))
    else:
        found = await service.records.read(
            lambda store: (
                store.thinned(selection, position, every, limit + 1)
                if every
                else store.page(selection, position, limit + 1)
            )
        )
        if len(found) > limit:
            found.pop()
            following = f"{microseconds(found[-1].time)}_{found[-1].asset}"
    body = msgspec.json.encode({"records": found, "next": following})
    return Response(body, media_type="application/json")
