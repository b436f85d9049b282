"""The Python client and its errors. Importing it loads no torch, Polars, asyncio or web stack."""

from typing import TYPE_CHECKING

from sensorserve.client.batch import Intervals
from sensorserve.client.errors import (
    AccessError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ServiceError,
    UnavailableError,
)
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
    """Imports `AsyncClient` on first use, since asyncio would add a sixth to the import time."""
    if name != "AsyncClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sensorserve.client.asynchronous import AsyncClient

    return AsyncClient
