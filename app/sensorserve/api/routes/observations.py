"""The routes that add, list, export, withdraw and restore lab values."""

from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse
from msgspec import Meta, Struct
from pydantic import BaseModel, Field

from sensorserve.api.access import require_write_access
from sensorserve.api.context import RequestContext, service_of
from sensorserve.api.errors import error_responses
from sensorserve.api.openapi import write_route
from sensorserve.api.routes.queries import Selected, Version
from sensorserve.codecs.codec import LARGE_BYTES
from sensorserve.codecs.lab import NAME_RULES, ObservationRequest, parse_observation
from sensorserve.codecs.validation_errors import decode_struct
from sensorserve.errors import NotFoundError
from sensorserve.feedback.observation import MAX_NAME, Observation, Value, Withdrawal
from sensorserve.model.card import ModelCard
from sensorserve.reports.lab_csv import observations_csv, observations_header
from sensorserve.serving.intake import add_lab_value
from sensorserve.tables.formats.cells import escape_formula


class Stored(BaseModel):
    """A stored lab value."""

    id: str
    asset: str
    time: datetime
    features: dict[str, Value | None]
    measured: dict[str, Value]
    history_rows: int = Field(description="How many earlier rows are stored with it")
    not_applied: dict[str, str] = Field(description="Outputs whose value is not applied, and why")
    withdrawn: Withdrawal | None = Field(description="When and why, if it was withdrawn")


class Receipt(Stored):
    """A lab value that was just sent, and what it did to the correction."""

    model: str
    version: str
    duplicate: bool = Field(description="Its id was stored before, so nothing changed")
    applied: bool = Field(description="Whether every value is applied")
    reason: str | None
    offsets: dict[str, float] = Field(description="What is now added to this asset's predictions")


class Listing(BaseModel):
    """One page of lab values."""

    observations: list[Stored] = Field(description="The newest first")
    next: str | None = Field(description="Give it as `after` for the next page")


class RestoreRequest(Struct, forbid_unknown_fields=True):
    """A withdrawn lab value to put back."""

    id: Annotated[str, Meta(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
    withdrawn: Annotated[
        Annotated[datetime, Meta(tz=True)] | None,
        Meta(description="The withdrawal's time, as it is listed; by default the latest"),
    ] = None


router = APIRouter(
    tags=["lab values"], prefix="/models/{name}", responses=error_responses(404, 422)
)

_EXPORT_ROWS = 500
_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


@router.post("/observations", **write_route(ObservationRequest))
async def add_observation(request: Request, name: str) -> Receipt:
    """Stores a lab value, and moves the correction that the asset's predictions get."""
    service = service_of(request)
    model = service.models.catalog.find(name)
    context = RequestContext(request)
    body = await context.read_body(LARGE_BYTES, model)
    zone = service.settings.zone_or(model.card.time_zone)
    parse = partial(parse_observation, body, model.card, zone)
    observation, time_given = await context.in_thread(parse) if len(body) > LARGE_BYTES else parse()
    intake = await add_lab_value(service, model, observation, time_given=time_given)
    return Receipt(
        **vars(_stored(model.card, intake.stored, intake.not_applied)),
        model=name,
        version=intake.version,
        duplicate=intake.duplicate,
        applied=not intake.not_applied,
        reason=" ".join(f"{output}: {why}" for output, why in intake.not_applied.items()) or None,
        offsets=intake.offsets,
    )


@router.get("/observations", responses=error_responses(503))
async def list_observations(
    request: Request,
    selection: Selected,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=r"^-?[0-9]{1,18}_[0-9]{1,18}$")] = None,
    withdrawn: Annotated[bool, Query(description="Those that were withdrawn instead")] = False,
) -> Listing:
    """Lists the observations, the newest first."""
    service = service_of(request)
    model = service.models.catalog.find(selection.model)
    selection = replace(selection, withdrawn=withdrawn)
    position = (int(after.split("_")[0]), int(after.split("_")[1])) if after else None
    page = await service.lab.page(selection, position, limit + 1, oldest_first=False)
    not_applied = partial(service.lab.not_applied, model)
    return Listing(
        observations=[_stored(model.card, o, not_applied(o)) for _, o in page[:limit]],
        next="_".join(map(str, page[limit - 1][0])) if len(page) > limit else None,
    )


@router.get(
    "/observations.csv", response_class=StreamingResponse, responses=_CSV | error_responses(503)
)
async def export_observations(
    request: Request,
    selection: Selected,
    version: Version = None,
    implausible: Annotated[bool, Query(description="Also the values that were refused")] = False,
) -> StreamingResponse:
    """Exports the observations, the oldest first, as a file that `sensorserve train` reads."""
    service = service_of(request)
    model = await service.models.find(selection.model, version)
    states = {} if implausible else service.lab.assets(model)
    read = partial(service.lab.page, selection, limit=_EXPORT_ROWS, oldest_first=True)
    first = await read(None)  # Before the headers are sent, so that a failure can be a 503.

    async def lines() -> AsyncIterator[str]:
        page = first
        yield observations_header(model.card)
        while page:
            yield observations_csv(model.card, (_for_csv(model.card, o) for _, o in page), states)
            page = await read(page[-1][0])

    headers = {"Content-Disposition": f'attachment; filename="{model.name}-observations.csv"'}
    return StreamingResponse(lines(), headers=headers, media_type="text/csv")


@router.delete(
    "/observations/{id:path}",
    dependencies=[Depends(require_write_access)],
    responses=error_responses(403, 503),
)
async def withdraw_observation(
    request: Request,
    name: str,
    id: Annotated[str, Path(min_length=1, **NAME_RULES)],
    reason: Annotated[str | None, Query(max_length=500, description="It is kept")] = None,
) -> Stored:
    """Withdraws an observation. It is kept, but the correction is as if it had never been sent."""
    service = service_of(request)
    model = service.models.catalog.find(name)
    if (withdrawn := await service.lab.withdraw(name, id, reason or None)) is None:
        raise NotFoundError(f"{name} has no observation {id!r}.")
    return _stored(model.card, withdrawn, {})


@router.post("/observations/restore", **write_route(RestoreRequest))
async def restore_observation(request: Request, name: str) -> Stored:
    """Puts a withdrawn observation back, with its readings, as if it had never been withdrawn."""
    service = service_of(request)
    model, lab = service.models.catalog.find(name), service.lab
    wanted = decode_struct(await RequestContext(request).read_body(LARGE_BYTES), RestoreRequest)
    restored = await lab.restore(name, wanted.id, wanted.withdrawn)
    if restored is None:
        when = f" at {wanted.withdrawn.isoformat()}" if wanted.withdrawn else ""
        raise NotFoundError(f"{name} has no observation {wanted.id!r} that was withdrawn{when}.")
    return _stored(model.card, restored, lab.not_applied(model, restored))


def _for_csv(card: ModelCard, sample: Observation) -> Observation:
    """Returns it with labels that no spreadsheet takes for a formula."""

    def escaped(values: dict[str, Any]) -> dict[str, Any]:
        return {k: escape_formula(v) if isinstance(v, str) else v for k, v in values.items()}

    measured = sample.with_whole_numbers(card.outputs).measured
    return replace(sample, features=escaped(sample.features), measured=escaped(measured))


def _stored(card: ModelCard, sample: Observation, not_applied: dict[str, str]) -> Stored:
    fields = asdict(sample.with_whole_numbers(card.outputs))
    return Stored(**fields, history_rows=sample.history_rows, not_applied=not_applied)
