"""Options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sensorserve.common.zones import find_zone

Command = Callable[..., None]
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


def panel_flag(panel: str, text: str, metavar: str | None = None, **limits: Any) -> Any:
    """Returns an option that --help lists under the heading `panel`."""
    return Option(help=text, metavar=metavar, rich_help_panel=panel, **limits)


def flag_group(name: str, parse: Callable[..., object]) -> Callable[[Command], Command]:
    """Returns a decorator that adds the parameters of `parse` to a command's flags.

    The command's parameter `name` gets what `parse` returns. A flag that the command declares
    itself goes only to the command.
    """

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        flags = [p for p in inspect.signature(parse).parameters.values() if p.name not in declared]
        parameters = [*(p for p in declared.values() if p.name != name), *flags]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            given[name] = parse(**{flag.name: given.pop(flag.name) for flag in flags})
            command(**given)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def set_variables(**flags: object) -> None:
    """Sets the SENSORSERVE_* variable of each flag that was given. Child processes inherit them."""
    for name, value in flags.items():
        if value is not None:
            os.environ[f"SENSORSERVE_{name.upper()}"] = str(value)


def zone_name(name: str) -> str:
    """Returns the value of --time-zone, or raises BadParameter if it names no zone."""
    try:
        find_zone(name)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    return name
