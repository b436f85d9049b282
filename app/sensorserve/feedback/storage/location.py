"""Where the database is, and its errors. It imports no SQLAlchemy, which is slow to load."""

from pathlib import Path

from sensorserve.errors import SensorserveError


def database_url(setting: str) -> str:
    return setting if "://" in setting else f"sqlite:///{setting}"


def sqlite_file(url: str) -> Path | None:
    if not url.startswith("sqlite:"):
        return None
    name = url.removeprefix("sqlite:///").partition("?")[0]
    if not url.startswith("sqlite:///") or name in ("", ":memory:"):
        raise SensorserveError("--database must name a file: lab values in memory would be lost.")
    return Path(name)


class StoreError(SensorserveError):
    """The database cannot be used just now."""


def database_lost(path: Path) -> StoreError:
    return StoreError(
        f"The database {path} was deleted, moved or replaced while it was open. "
        "Stop the service, restore the file if you have a copy, and start again."
    )
