"""The query parameters that the routes for lab values and the prediction log share."""

from datetime import datetime
from typing import Annotated

from fastapi import Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import WithJsonSchema

from sensorserve.api.context import service_of
from sensorserve.codecs.lab import Name
from sensorserve.common.zones import ZONE_HEADER
from sensorserve.feedback.observation import Selection, parse_time

_ISO = (
    "in ISO 8601. Without a zone it is in SENSORSERVE_TIME_ZONE, or else in the model's zone, or "
    "else in UTC. A date alone is its midnight. In a URL, + is %2B."
)
_Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]

Asset = Annotated[Name | None, Query(description="Only this asset; if absent or empty, all")]
Version = Annotated[str | None, Query(description="By default, the live version")]
_From = Annotated[_Time | None, Query(alias="from", description=f"From this time on, {_ISO}")]
_To = Annotated[_Time | None, Query(alias="to", description=f"Before this time, {_ISO}")]


async def _select(
    request: Request,
    response: Response,
    name: str,
    asset: Asset = None,
    start: _From = None,
    end: _To = None,
) -> Selection:
    service = service_of(request)
    zone = service.settings.zone_or(
        service.models.catalog.versions_of(name).described.card.time_zone
    )
    if zone:
        response.headers[ZONE_HEADER] = zone
    return Selection(name, asset or None, _time(start, "from", zone), _time(end, "to", zone))


def _time(text: str | None, parameter: str, zone: str | None) -> datetime | None:
    try:
        return None if text is None else parse_time(text, zone)
    except ValueError as error:
        fault = {"loc": ["query", parameter], "msg": f"{parameter} {error}", "type": "value_error"}
        raise RequestValidationError([fault]) from None


Selected = Annotated[Selection, Depends(_select)]
