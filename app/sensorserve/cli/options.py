"""Options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


CacheDir = Annotated[
    Path | None,
    Option(help="Where built kernels are kept.", show_default="~/.cache/sensorserve"),
]


def export(**flags: object) -> None:
    """Sets the SENSORSERVE_* variable of each flag that was given. Child processes inherit them."""
    for name, value in flags.items():
        if value is not None:
            os.environ[f"SENSORSERVE_{name.upper()}"] = str(value)
