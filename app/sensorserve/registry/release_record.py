"""The release record, `<folder>/<name>/release.json`: which version is live, and a log."""

import stat
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sensorserve.errors import SensorserveError

RECORD = "release.json"
MAX_BYTES = 16 * 2**20

Action = Literal["start", "stage", "promote", "rollback", "shadow"]
_Version = Annotated[int, Meta(ge=1, lt=10**18)]


class Change(Struct, frozen=True):
    """One entry of the log."""

    time: datetime
    action: Action
    version: _Version | None  # None: nothing was live at the start, or shadowing ended.
    previous: _Version | None = None  # What it took the place of.


class Promotion(Struct, frozen=True, forbid_unknown_fields=True):
    """A version that was made live."""

    version: _Version
    new_columns: bool = False  # Callers had to change for it, so no earlier one can stand in.


class Release(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of a release record."""

    format: Literal[1] = 1
    promoted: tuple[Promotion, ...]  # The last is live, and a rollback removes it.
    shadow: _Version | None = None
    log: tuple[Change, ...] = ()

    @property
    def live(self) -> int | None:
        """The version that was promoted last."""
        return self.promoted[-1].version if self.promoted else None

    @property
    def fallbacks(self) -> list[int]:
        """The live version, then each earlier one that can replace it with no change to callers."""
        first = max((i for i, p in enumerate(self.promoted) if p.new_columns), default=0)
        return [promotion.version for promotion in reversed(self.promoted[first:])]

    @property
    def highest(self) -> int:
        """The highest version that it mentions."""
        logged = (change.version or 0 for change in self.log)
        return max(self.shadow or 0, *(p.version for p in self.promoted), *logged, 0)

    def with_log_entry(
        self, action: Action, version: int | None, previous: int | None = None
    ) -> "Release":
        """Returns the record with one more entry in its log."""
        change = Change(datetime.now(UTC).replace(microsecond=0), action, version, previous)
        return replace(self, log=(*self.log, change))

    def encode(self) -> bytes:
        """Returns the file's bytes."""
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class ReleaseError(SensorserveError):
    """A release record is there, but cannot be read."""


def read_release(folder: Path, name: str) -> Release | None:
    """Reads the model's release record, if it has one. It raises ReleaseError."""
    path = folder / name / RECORD
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode) or status.st_size > MAX_BYTES:
            raise OSError(f"it is not a regular file of at most {MAX_BYTES >> 20} MiB")
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Release)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ReleaseError(f"{path} cannot be read: {error.strerror or error}") from error
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ReleaseError(f"{path} is not a release record of format 1: {error}") from error
