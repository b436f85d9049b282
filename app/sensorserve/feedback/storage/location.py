"""Where the database is, and its errors. It imports no SQLAlchemy, which is slow to load."""

from pathlib import Path

from sensorserve.errors import SensorserveError


class StoreError(SensorserveError):
    """The database cannot be used just now."""


def locate(setting: str) -> tuple[str, Path | None]:
    """Returns the URL for the database setting, a path or a URL, and its file if it is SQLite."""
    url = setting if "://" in setting else f"sqlite:///{setting}"
    if not url.startswith("sqlite:"):
        return url, None
    name = url.removeprefix("sqlite:///").partition("?")[0]
    if not url.startswith("sqlite:///") or name in ("", ":memory:"):
        raise SensorserveError("A database in memory would lose its lab values. Name a file.")
    return url, Path(name)


def database_lost(path: Path) -> StoreError:
    """Returns the error for a SQLite file that has gone."""
    return StoreError(
        f"The database {path} was deleted, moved or replaced while it was open. "
        "Stop the service, restore the file if you have a copy, and start again."
    )
