"""The service's settings. Each is the variable SENSORSERVE_<NAME>.

The kernel libraries' variables are read in `extension/`, since they also apply without the service.
"""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from sensorserve.errors import SensorserveError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SENSORSERVE_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    models: Path = Path("models")
    default_model: str | None = None
    max_rows: int = Field(default=65536, ge=1)
    max_body_bytes: int = Field(default=8 * 2**20, ge=1024)


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"SENSORSERVE_{str(first['loc'][0]).upper()}"
        raise SensorserveError(f"{name} is {first['input']!r}. {first['msg']}.") from None
