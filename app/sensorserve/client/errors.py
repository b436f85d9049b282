"""The errors that a call to the service can raise."""

from sensorserve.errors import SensorserveError


class ServiceError(SensorserveError):
    """A call failed. `status` and `request_id` are None if the service gave no answer."""

    def __init__(
        self, message: str, status: int | None = None, request_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.request_id = status, request_id


class InvalidRequestError(ServiceError, ValueError):
    """The rows or the arguments are wrong, so the same call would fail again."""


class SeveralAssetsError(InvalidRequestError):
    """Rows may be those of several assets. `evidence` says why, and `column` may have their ids."""

    def __init__(self, argument: str, evidence: str, column: object = None) -> None:
        advice = (
            "Name the column of their ids in `asset_column`"
            if column is None
            else f"Give asset_column={column!r}, or whichever column has their ids"
        )
        super().__init__(
            f"`{argument}` may hold several assets: {evidence}. {advice}. If all the rows are one "
            "asset's, give asset_column=False."
        )
        self.evidence = evidence


class OtherAssetError(InvalidRequestError):
    """Rows are named as those of another asset than the one given. `evidence` says where."""

    def __init__(self, argument: str, asset: str, column: object, found: str) -> None:
        self.evidence = f"{column!r} is {found[:40]!r}"
        super().__init__(
            f"`asset` is {asset!r}, but in `{argument}`, {self.evidence}. Give "
            f"asset_column={column!r} in its place or, if `asset` is right, asset_column=False."
        )


class AccessError(ServiceError):
    """The API key is missing or wrong, or this client has no write access."""


class NotFoundError(ServiceError, LookupError):
    """There is no such model, version or observation."""


class ConflictError(ServiceError):
    """Another observation has this id, or the model has too many assets."""


class UnavailableError(ServiceError):
    """The service could not be reached, or was still busy or not ready after every retry."""


ERROR_BY_STATUS: dict[int, type[ServiceError]] = {
    **dict.fromkeys((400, 413, 415, 422), InvalidRequestError),
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    409: ConflictError,
    **dict.fromkeys((408, 429, 502, 503, 504), UnavailableError),
}
