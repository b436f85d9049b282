"""The routes for lab values and drift."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse

from sensorserve.api.access import guard
from sensorserve.api.context import LARGE_BYTES
from sensorserve.api.errors import WITH_A_BODY, documented
from sensorserve.api.lab_schemas import (
    AssetDrift,
    Listing,
    ModelDrift,
    ObservationRequest,
    Receipt,
    Stored,
)
from sensorserve.api.openapi import body_of
from sensorserve.api.schemas import NAME_RULES, Name
from sensorserve.api.state import exchange_of, service_of
from sensorserve.codecs.observations import parse_observation
from sensorserve.feedback import export
from sensorserve.feedback.observation import ConflictError, Observation
from sensorserve.serving.catalog import NotFoundError, ServedModel

router = APIRouter(tags=["lab values"], prefix="/models/{name}", responses=documented(404, 422))

_EXPORT_ROWS = 500
_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
Asset = Annotated[Name | None, Query(description="Only this asset")]
Version = Annotated[str | None, Query(description="By default, the current version")]


@router.post(
    "/observations",
    dependencies=[Depends(guard)],
    responses=documented(403, 409, *WITH_A_BODY),
    openapi_extra=body_of(ObservationRequest),
)
async def add_observation(request: Request, name: str) -> Receipt:
    """Stores a lab value, and moves the offset that the asset's predictions get."""
    service = service_of(request)
    model = service.catalog.find(name)
    new, timed = parse_observation(await exchange_of(request).read(LARGE_BYTES), model.card)
    known = await service.feedback.add(name, new)
    if known and known != replace(new, time=new.time if timed else known.time, units=known.units):
        raise ConflictError("Another observation has this id. To correct it, withdraw it first.")
    model = service.catalog.versions.get(name, {}).get(model.version, model)
    stored, state = _stored(model, known or new), model.assets.get(new.asset)
    if service.feedback.problem:
        stored.not_applied = dict.fromkeys(new.measured, "It is stored, and will be applied soon.")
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
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=r"^-?[0-9]{1,18}_[0-9]{1,18}$")] = None,
) -> Listing:
    """Lists the observations, the newest first."""
    service = service_of(request)
    model = service.catalog.find(name)
    place = (int(after.split("_")[0]), int(after.split("_")[1])) if after else None
    page = await service.feedback.page(name, asset, place, limit + 1, oldest_first=False)
    return Listing(
        observations=[_stored(model, observation) for _, observation in page[:limit]],
        next="_".join(map(str, page[limit - 1][0])) if len(page) > limit else None,
    )


@router.get("/observations.csv", response_class=StreamingResponse, responses=_CSV | documented(503))
async def export_observations(
    request: Request,
    name: str,
    asset: Asset = None,
    version: Version = None,
    implausible: Annotated[bool, Query(description="Also the values that were refused")] = False,
) -> StreamingResponse:
    """Exports them, the oldest first, as a file that `sensorserve train` reads."""
    service = service_of(request)
    model = service.catalog.find(name, version)
    card, judged = model.card, {} if implausible else model.assets
    first = await service.feedback.page(name, asset, None, _EXPORT_ROWS, oldest_first=True)

    async def lines() -> AsyncIterator[str]:
        page = first
        yield export.header(card)
        while page:
            yield export.rows(card, (observation for _, observation in page), judged)
            page = await service.feedback.page(
                name, asset, page[-1][0], _EXPORT_ROWS, oldest_first=True
            )

    headers = {"Content-Disposition": f'attachment; filename="{name}-observations.csv"'}
    return StreamingResponse(lines(), headers=headers, media_type="text/csv")


@router.delete(
    "/observations/{id:path}", dependencies=[Depends(guard)], responses=documented(403, 503)
)
async def withdraw_observation(
    request: Request, name: str, id: Annotated[str, Path(**NAME_RULES)]
) -> Stored:
    """Deletes an observation, and returns it. The offsets become as if it had never been sent."""
    service = service_of(request)
    model = service.catalog.find(name)
    if (found := await service.feedback.withdraw(name, id)) is None:
        raise NotFoundError(f"{name} has no observation {id!r}.")
    return _stored(model, found)


@router.get("/drift")
async def get_drift(
    request: Request, name: str, asset: Asset = None, version: Version = None
) -> ModelDrift:
    """Each asset's offsets, recent errors, interval coverage and alarms. It needs no database."""
    model = service_of(request).catalog.find(name, version)
    assets = {
        key: AssetDrift(
            alarm=any(drift.alarm for drift in state.drift.values()),
            outputs=state.drift,
            residuals=state.residuals if asset else None,
        )
        for key, state in sorted(model.assets.copy().items())
        if asset in (None, key)
    }
    alarm = any(each.alarm for each in assets.values())
    return ModelDrift(model=name, version=model.version, alarm=alarm, assets=assets)


def _stored(model: ServedModel, observation: Observation) -> Stored:
    state = model.assets.get(observation.asset)
    refusals = state.not_applied(observation) if state else {}
    return Stored(**vars(observation), not_applied=refusals)
