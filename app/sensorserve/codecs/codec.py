"""What a transport needs of a protocol in order to serve predictions in it."""

from collections.abc import Iterable
from typing import Any, Protocol

from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel

# Past this, parsing or writing JSON in one go would hold up the event loop.
LARGE_BYTES = 256 * 1024

Headers = dict[bytes, bytes]  # A request's, with names in lower case.
HeaderLines = tuple[tuple[bytes, bytes], ...]
JSON_TYPE: HeaderLines = ((b"content-type", b"application/json"),)
# An answer's headers and parts. Each part is made when it is asked for, in about a millisecond.
Encoded = tuple[HeaderLines, Iterable[bytes]]


class Codec(Protocol):
    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool: ...

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> InferenceRequest:
        """Returns the request, or raises InvalidError."""

    def encode(self, model: ServedModel, request: Any, result: InferenceResult) -> Encoded:
        """Writes the answer to a request from `decode`. It does not use the readings."""
