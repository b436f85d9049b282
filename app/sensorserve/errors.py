"""Failures that a user can put right."""

import re

_NO_MEMORY = re.compile("std::bad_alloc|can't allocate memory|out of memory|ALLOC(ATION)?_FAILED")


class SensorserveError(Exception):
    """A failure whose message names the cause, and is shown without a traceback.

    `hint` says which flags would put it right. Only the command line shows it.
    """

    def __init__(self, message: object = "", *, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint

    def with_hint(self) -> str:
        """Returns the message and its hint, as the command line shows them."""
        return f"{self} {self.hint}".rstrip()


class BusyError(SensorserveError):
    """The service is at one of its limits. The same request may succeed shortly."""


class NotReadyError(SensorserveError):
    """The service cannot vouch for its answers."""


class NotFoundError(SensorserveError):
    """There is no such model, version, op or observation."""


class UnauthorisedError(SensorserveError):
    """The API key is absent or wrong."""


class ForbiddenError(SensorserveError):
    """This client may not call a route that changes something."""


class TooSlowError(SensorserveError):
    """The request ran out of time."""


class TooLargeError(SensorserveError):
    """The body is over the limit."""


class UnsupportedError(SensorserveError):
    """The body is compressed in an unknown way."""


Place = tuple[str | int, ...]  # The keys and positions that lead to a value in a JSON body.


class InvalidError(SensorserveError):
    """The request is not valid. `kind` is the fault's `type` in the answer."""

    def __init__(self, place: Place, kind: str, message: str, *, hint: str = "") -> None:
        super().__init__(message, hint=hint)
        self.place = place
        self.kind = kind


class ModelError(InvalidError):
    """One of a model's ops refused these readings, as a plug-in's may."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            ("features",), "model_error", f"The model refuses these readings: {reason}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocation failed. torch may report that as a bare RuntimeError."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
