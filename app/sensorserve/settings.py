"""The service's settings. The kernel libraries' own variables are read in `extension/`."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from sensorserve.common.zones import find_zone, is_utc
from sensorserve.errors import SensorserveError

DRAIN_SECONDS = 30  # How long requests in progress get to finish at shutdown.


class Settings(BaseSettings):
    """Holds each variable SENSORSERVE_<NAME>. docs/running.md describes them."""

    model_config = SettingsConfigDict(env_prefix="SENSORSERVE_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    root_path: str = ""
    workers: int = Field(default=1, ge=1, le=256)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    math: Literal["exact", "fast"] = "exact"
    models: Path = Path("models")
    default_model: str | None = None
    max_rows: int = Field(default=65536, ge=1)
    max_body_bytes: int = Field(default=8 * 2**20, ge=1024)
    max_result_values: int = Field(default=2**24, ge=2**17)  # An inline request's has fewer.
    max_work_seconds: float = Field(default=300, ge=0.1, le=86400)
    max_batch_rows: int = Field(default=8192, ge=1)
    max_queued_rows: int = Field(default=262144, ge=1)
    max_queued_bytes: int = Field(default=128 * 2**20, ge=1024)
    upload_seconds: float = Field(default=30, gt=0, le=86400)
    database: SecretStr = SecretStr("sensorserve.db")
    max_assets: int = Field(default=1000, ge=1)
    record_days: float = Field(default=90, gt=0, le=36500)
    time_zone: str | None = None
    api_key: SecretStr | None = None
    allow_writes: bool = False
    log_format: Literal["text", "json"] = "text"
    access_log: bool = False
    traces: bool = False

    @field_validator("root_path")
    @classmethod
    def _as_prefix(cls, path: str) -> str:
        if not re.fullmatch(r"(/[\w.~-]+)*/?", path, re.ASCII):
            raise ValueError("it must be a path such as /ml, of letters, digits and _.~-")
        return path.rstrip("/")

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str | None) -> str | None:
        if name is not None:
            find_zone(name)
        return name

    def zone_or(self, model_zone: str | None) -> str | None:
        """Returns the zone of times that have none: this setting's, or else the model's.

        A model's UTC does not count. It describes a historian's export, and not a lab's clock.
        """
        return self.time_zone or (None if is_utc(model_zone or "UTC") else model_zone)


def read_settings() -> Settings:
    """Reads the settings from the environment, or raises an error that names the bad variable."""
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"SENSORSERVE_{str(first['loc'][0]).upper()}"
        raise SensorserveError(f"{name} is {first['input']!r}. {first['msg']}.") from None
