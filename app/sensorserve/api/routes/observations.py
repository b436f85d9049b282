"""The routes that add, list, export and withdraw lab values."""

from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from sensorserve.api.access import require_write_access
from sensorserve.api.context import RequestContext, service_of
from sensorserve.api.errors import WITH_A_BODY, documented
from sensorserve.api.openapi import body_of
from sensorserve.api.routes.queries import Asset, End, Start, Version
from sensorserve.codecs.codec import LARGE_BYTES
from sensorserve.codecs.lab import NAME_RULES, ObservationRequest, parse_observation
from sensorserve.errors import NotFoundError
from sensorserve.feedback.observation import (
    ConflictError,
    Observation,
    Selection,
    Source,
    Withdrawal,
)
from sensorserve.inference.served_model import ServedModel
from sensorserve.reports import csv as export
from sensorserve.serving.service import Service


class Stored(BaseModel):
    id: str
    asset: str
    time: datetime
    features: dict[str, float | None]
    measured: dict[str, float]
    history_rows: int = Field(description="How many earlier rows are stored with it")
    not_applied: dict[str, str] = Field(description="Outputs whose value is not applied, and why")
    withdrawn: Withdrawal | None = Field(description="When and why, if it has been")


class Receipt(Stored):
    model: str
    version: str
    duplicate: bool = Field(description="Its id was stored before, so nothing changed")
    applied: bool = Field(description="Whether every value is")
    reason: str | None
    offsets: dict[str, float] = Field(description="What is now added to this asset's predictions")


class Listing(BaseModel):
    observations: list[Stored] = Field(description="The newest first")
    next: str | None = Field(description="Give it as `after` for the next page")


router = APIRouter(tags=["lab values"], prefix="/models/{name}", responses=documented(404, 422))

_EXPORT_ROWS = 500
_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


@router.post(
    "/observations",
    dependencies=[Depends(require_write_access)],
    responses=documented(403, 409, *WITH_A_BODY),
    openapi_extra=body_of(ObservationRequest),
)
async def add_observation(request: Request, name: str) -> Receipt:
    """Stores a lab value, and moves the correction that the asset's predictions get."""
    service = service_of(request)
    model = service.catalog.find(name)
    new, timed = parse_observation(await RequestContext(request).read_body(LARGE_BYTES), model.card)
    if not new.features:
        new = await service.records.with_readings(name, service.catalog.versions_of(name), new)
    elif any(join := (model.card.lab_delay, model.card.average)):
        new.source = Source(*join, doubt=None, gave_readings=False)
    known = await service.feedback.add(name, new)
    if known and not _is_repeat(known, new if timed else replace(new, time=known.time)):
        raise ConflictError("Another observation has this id. To correct it, withdraw it first.")
    model = service.catalog.current.get(name, model)  # Only a loaded version gets the value.
    stored, state = (
        _stored(service, model, known or new),
        service.feedback.assets(model).get(new.asset),
    )
    if service.feedback.problem:
        stored.not_applied = dict.fromkeys(new.measured, "It is stored, and will be applied soon.")
    elif failure := service.feedback.failures.get((model, new.asset)):
        stored.not_applied = dict.fromkeys(new.measured, f"It is stored. {failure}")
    return Receipt(
        **vars(stored),
        model=name,
        version=model.version,
        duplicate=known is not None,
        applied=not stored.not_applied,
        reason=" ".join(f"{key}: {why}" for key, why in stored.not_applied.items()) or None,
        offsets={key: drift.offset for key, drift in state.drift.items()} if state else {},
    )


@router.get("/observations", responses=documented(503))
async def list_observations(
    request: Request,
    name: str,
    asset: Asset = None,
    start: Start = None,
    end: End = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=r"^-?[0-9]{1,18}_[0-9]{1,18}$")] = None,
    withdrawn: Annotated[bool, Query(description="Those that were withdrawn instead")] = False,
) -> Listing:
    """Lists the observations, the newest first."""
    service = service_of(request)
    model = service.catalog.find(name)
    selection = Selection(name, asset or None, start, end, withdrawn)
    position = (int(after.split("_")[0]), int(after.split("_")[1])) if after else None
    page = await service.feedback.page(selection, position, limit + 1, oldest_first=False)
    return Listing(
        observations=[_stored(service, model, observation) for _, observation in page[:limit]],
        next="_".join(map(str, page[limit - 1][0])) if len(page) > limit else None,
    )


@router.get("/observations.csv", response_class=StreamingResponse, responses=_CSV | documented(503))
async def export_observations(
    request: Request,
    name: str,
    asset: Asset = None,
    start: Start = None,
    end: End = None,
    version: Version = None,
    implausible: Annotated[bool, Query(description="Also the values that were refused")] = False,
) -> StreamingResponse:
    """Exports them, the oldest first, as a file that `sensorserve train` reads."""
    service = service_of(request)
    model = await service.find(name, version)
    card, judged = model.card, {} if implausible else service.feedback.assets(model)
    selection = Selection(name, asset or None, start, end)
    first = await service.feedback.page(selection, None, _EXPORT_ROWS, oldest_first=True)

    async def lines() -> AsyncIterator[str]:
        page = first
        yield export.header(card)
        while page:
            yield export.rows(card, (observation for _, observation in page), judged)
            page = await service.feedback.page(
                selection, page[-1][0], _EXPORT_ROWS, oldest_first=True
            )

    headers = {"Content-Disposition": f'attachment; filename="{name}-observations.csv"'}
    return StreamingResponse(lines(), headers=headers, media_type="text/csv")


@router.delete(
    "/observations/{id:path}",
    dependencies=[Depends(require_write_access)],
    responses=documented(403, 503),
)
async def withdraw_observation(
    request: Request,
    name: str,
    id: Annotated[str, Path(min_length=1, **NAME_RULES)],
    reason: Annotated[str | None, Query(max_length=500, description="It is kept")] = None,
) -> Stored:
    """Withdraws an observation. It is kept, but the correction is as if it had never been sent."""
    service = service_of(request)
    model = service.catalog.find(name)
    if (found := await service.feedback.withdraw(name, id, reason or None)) is None:
        raise NotFoundError(f"{name} has no observation {id!r}.")
    return _stored(service, model, found)


def _is_repeat(known: Observation, new: Observation) -> bool:
    if known.is_from_record and new.is_from_record:  # More may have been recorded between the two.
        return (known.asset, known.time, known.measured) == (new.asset, new.time, new.measured)
    return known == replace(new, units=known.units, source=known.source)


def _stored(service: Service, model: ServedModel, observation: Observation) -> Stored:
    state = service.feedback.assets(model).get(observation.asset)
    refusals = state.not_applied(observation) if state and not observation.withdrawn else {}
    return Stored(
        **asdict(observation), history_rows=observation.history_rows, not_applied=refusals
    )
