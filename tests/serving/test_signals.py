"""A stop signal ends start-up work at once, and still reaches the server's own handler."""

import asyncio
import signal

import pytest

from sensorserve.serving.startup import unless_stopped


@pytest.mark.parametrize("signalled", [True, False], ids=["signalled", "undisturbed"])
def test_unless_stopped(signalled):
    received = []

    def handler(number, _):
        received.append(number)

    async def work():
        if signalled:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.Event().wait()

    before = signal.signal(signal.SIGTERM, handler)
    try:
        assert asyncio.run(unless_stopped(work())) is not signalled
        assert (received, signal.getsignal(signal.SIGTERM)) == (
            [signal.SIGTERM] * signalled,
            handler,
        )
    finally:
        signal.signal(signal.SIGTERM, before)
