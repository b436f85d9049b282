"""A trend: one asset's logged predictions, summarised in buckets of time."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from sensorserve.inference.result import Quality

# One page of a trend ends at the first of these limits.
MAX_RECORDS, MAX_BUCKETS, MAX_SECONDS = 200_000, 2000, 1


class OutputRange(Struct, omit_defaults=True):
    """What was served for one output within a bucket."""

    lowest: float | None = None
    highest: float | None = None
    lower: Annotated[float | None, Meta(description="The lowest end of any interval")] = None
    upper: Annotated[float | None, Meta(description="The highest end of any interval")] = None
    labels: Annotated[list[str], Meta(description="For a category, each that was served")] = []


class Bucket(Struct):
    """The records of one span of time. `first` and `last` are the oldest's and newest's times."""

    start: datetime
    first: datetime
    last: datetime
    period: Annotated[float, Meta(description="Of the last record, in seconds")]
    records: int = 0
    stopped: Annotated[int, Meta(description="How many of them found the unit stopped")] = 0
    quality: Annotated[Quality | None, Meta(description="The worst while it was running")] = None
    gap: Annotated[bool, Meta(description="Whether a record is missing in it or before it")] = False
    outputs: dict[str, OutputRange] = {}


class Trend(Struct):
    """One page of buckets, the newest first. Give `next` as `to` for the next page."""

    buckets: list[Bucket]
    next: datetime | None
