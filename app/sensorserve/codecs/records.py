"""Turns the body of a request that records predictions into Records."""

import codecs
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from sensorserve.codecs.observations import checked_time
from sensorserve.codecs.validation_errors import struct_error, unknown_key
from sensorserve.errors import InvalidError
from sensorserve.feedback.record import MAX_RECORDS, MOST_AHEAD, Record
from sensorserve.missing import sentinel_values
from sensorserve.serving.catalog import Versions


class RecordRequest(msgspec.Struct, forbid_unknown_fields=True):
    records: Annotated[list[Record], msgspec.Meta(min_length=1, max_length=MAX_RECORDS)]


_decode = msgspec.json.Decoder(RecordRequest).decode


def parse_records(body: bytes, model: Versions) -> list[Record]:
    """A record's names must be its version's. If that is gone, they are taken as they are."""
    try:
        records = _decode(body.removeprefix(codecs.BOM_UTF8)).records
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise struct_error(error) from None
    columns = {
        version: ([c.name for c in card.inputs], [c.name for c in card.outputs])
        for version, card in model.cards.items()
    }
    sentinels = sentinel_values(model.shown.card.missing_values)
    latest = datetime.now(UTC) + MOST_AHEAD
    for i, each in enumerate(records):
        each.time = checked_time(each.time, ("records", i, "time"))
        each.features = {k: None if v in sentinels else v for k, v in each.features.items()}
        if each.time > latest:
            message = "time is over five minutes from now. Check its zone"
            raise InvalidError(("records", i, "time"), "time_range", message)
        if (each.quality == "bad") == any(v is not None for v in each.predictions.values()):
            message = "A bad record has no values, and any other has some"
            raise InvalidError(("records", i, "predictions"), "value_error", message)
        if each.quality != "bad" and not (each.running and each.version):
            message = "A record with no version, or of a stopped unit, is bad"
            raise InvalidError(("records", i, "quality"), "value_error", message)
        if known := columns.get(each.version or ""):
            for field in ("features", "predictions", "lower", "upper"):
                names, noun = (known[0], "input") if field == "features" else (known[1], "output")
                for key in getattr(each, field).keys() - names:
                    raise unknown_key(("records", i, field), key, names, noun)
    return records
