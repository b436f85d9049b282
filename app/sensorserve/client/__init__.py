"""The Python client, and its errors. It imports neither torch nor the web stack."""

from typing import TYPE_CHECKING

from sensorserve.client.errors import (
    AccessError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ServiceError,
    UnavailableError,
)
from sensorserve.client.rows import Intervals
from sensorserve.client.synchronous import Client

if TYPE_CHECKING:
    from sensorserve.client.asynchronous import AsyncClient

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "Intervals",
    "InvalidRequestError",
    "NotFoundError",
    "ServiceError",
    "UnavailableError",
]


def __getattr__(name: str) -> object:
    """Imports asyncio only for those who use it: it takes a sixth of the whole import's time."""
    if name != "AsyncClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sensorserve.client.asynchronous import AsyncClient

    return AsyncClient
