"""The limit on what waits for the service."""

import asyncio
from types import SimpleNamespace

from sensorserve.client import UnavailableError
from sensorserve.stream import outbox
from sensorserve.stream.spool import Spool
from tests.support.observations import RECORD


def test_the_outbox_keeps_the_newest_records_through_an_outage(monkeypatch):
    async def add_records(part):
        if is_down:
            raise UnavailableError("down")
        sent.extend(part)

    monkeypatch.setattr(outbox, "_MAX_BYTES", 10_000)
    box, sent = outbox.Outbox(SimpleNamespace(add_records=add_records), Spool(None)), []
    for is_down in [True] * 100 + [False]:  # noqa: B007
        box.add_records([RECORD] * 5)
        asyncio.run(box.flush())
    assert 10_000 - len(sent[0]) < sum(map(len, sent)) <= 10_000
