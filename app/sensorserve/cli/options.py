"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Device = Literal["auto", "cpu", "cuda"]
Activation = Literal["relu", "elu", "silu"]

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Description = Annotated[str, Option(help="A note for /models, such as the data's credit.")]
DeviceFlag = Annotated[
    Device, Option(envvar="SENSORSERVE_DEVICE", help="auto takes a GPU that works.")
]
ModelName = Annotated[str, Argument(metavar="NAME", help="The model.")]
Models = Annotated[Path, Option(envvar="SENSORSERVE_MODELS", help="The model folder.")]
Name = Annotated[str, Option(help="The model's name.")]
Version = Annotated[int | None, Option(min=1, help="The version.", show_default="the live one")]
CacheDir = Annotated[
    Path | None,
    Option(help="Where built kernels are kept.", show_default="~/.cache/sensorserve"),
]


def set_variables(**flags: object) -> None:
    """Sets the SENSORSERVE_* variable of each flag that was given. Child processes inherit them."""
    for name, value in flags.items():
        if value is not None:
            os.environ[f"SENSORSERVE_{name.upper()}"] = str(value)
