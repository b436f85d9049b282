"""Lets SIGTERM and SIGINT cut start-up work short. A server acts on them only after it."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any


async def unless_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Runs the work, and returns False if a signal cancelled it. The usual handler runs too."""
    task, previous = asyncio.create_task(work), dict[signal.Signals, Any]()

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    def stop(number: int, _: object) -> None:
        restore()
        task.get_loop().call_soon_threadsafe(task.cancel)
        signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        previous |= {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        restore()
    if not task.cancelled():
        task.result()
    return not task.cancelled()
