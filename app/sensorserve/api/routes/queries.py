"""The query parameters that the routes for lab values and the prediction log share."""

from datetime import datetime
from typing import Annotated

from fastapi import Depends, Query
from pydantic import BeforeValidator

from sensorserve.codecs.lab import Name
from sensorserve.feedback.observation import Selection, parse_time

_Time = Annotated[datetime, BeforeValidator(parse_time)]
_ISO = "in ISO 8601. Without a zone it is UTC. In a URL, + is %2B."

Asset = Annotated[Name | None, Query(description="Only this asset; if absent or empty, all")]
Version = Annotated[str | None, Query(description="By default, the live version")]
_From = Annotated[_Time | None, Query(alias="from", description=f"From this time on, {_ISO}")]
_To = Annotated[_Time | None, Query(alias="to", description=f"Before this time, {_ISO}")]


async def _select(
    name: str, asset: Asset = None, start: _From = None, end: _To = None
) -> Selection:
    return Selection(name, asset or None, start, end)


Selected = Annotated[Selection, Depends(_select)]
