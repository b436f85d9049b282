"""The interface between the HTTP layer and a prediction protocol."""

from collections.abc import Iterable
from typing import Any, Protocol

from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel

# Past this, parsing or writing JSON in one go would block the event loop.
LARGE_BYTES = 256 * 1024

Headers = dict[bytes, bytes]  # A request's, with names in lower case.
HeaderLines = tuple[tuple[bytes, bytes], ...]
JSON_TYPE: HeaderLines = ((b"content-type", b"application/json"),)
# A response's headers and body parts. Each part is encoded on demand, in about a millisecond.
Encoded = tuple[HeaderLines, Iterable[bytes]]


class Codec(Protocol):
    """Decodes one protocol's prediction requests, and encodes its responses."""

    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        """Returns whether `decode` should run in a thread, so as not to block the event loop."""

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> InferenceRequest:
        """Parses a request, or raises InvalidError."""

    def encode(self, model: ServedModel, request: Any, result: InferenceResult) -> Encoded:
        """Encodes the response to a request from `decode`, whose readings may have been freed."""
