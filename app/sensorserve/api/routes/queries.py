"""The query parameters that the routes for lab values and the record share."""

from datetime import datetime
from typing import Annotated

from fastapi import Query
from fastapi.exceptions import RequestValidationError
from pydantic import BeforeValidator

from sensorserve.codecs.lab import Name
from sensorserve.feedback.observation import parse_time

_Time = Annotated[datetime, BeforeValidator(parse_time)]
_ISO = "in ISO 8601. Without a zone it is UTC. In a URL, + is %2B."

Asset = Annotated[Name | None, Query(description="Only this asset; if absent or empty, all")]
Version = Annotated[str | None, Query(description="By default, the current version")]
Start = Annotated[_Time | None, Query(alias="from", description=f"From this time on, {_ISO}")]
End = Annotated[_Time | None, Query(alias="to", description=f"Before this time, {_ISO}")]


def bad_query(name: str, message: str) -> RequestValidationError:
    return RequestValidationError([{"loc": ["query", name], "msg": message, "type": "value_error"}])
