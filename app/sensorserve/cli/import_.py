"""`sensorserve import`."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import Activation, Description, Models, Name
from sensorserve.cli.reading import parse_units
from sensorserve.errors import SensorserveError


def _list_option(text: str, default: str) -> Any:
    return Option(metavar="A,B,...", help=text, show_default=default)


def import_model(
    state_dict: Annotated[Path, Argument(help="A safetensors file, or one from torch.save.")],
    name: Name,
    activation: Annotated[Activation, Option(help="What runs between the linear layers.")],
    models: Models = Path("models"),
    inputs: Annotated[
        list[str] | None, Option("--input", help="Each input's name.", show_default="x1, x2, ...")
    ] = None,
    outputs: Annotated[
        list[str] | None, Option("--output", help="Each output's name.", show_default="y1, y2, ...")
    ] = None,
    input_mean: Annotated[str | None, _list_option("Subtracted from the readings.", "0")] = None,
    input_scale: Annotated[str | None, _list_option("Then divides them.", "1")] = None,
    output_scale: Annotated[
        str | None, _list_option("Multiplies the network's outputs.", "1")
    ] = None,
    output_mean: Annotated[str | None, _list_option("Then added to them.", "0")] = None,
    unit: Annotated[
        list[str] | None, Option(metavar="COLUMN=UNIT", help="A unit. Repeatable.")
    ] = None,
    missing: Annotated[
        list[float] | None, Option(help="A value that means no reading. Repeatable.")
    ] = None,
    description: Description = "",
) -> None:
    """Add a SensorRegressor's or nn.Sequential's weights to the model folder."""
    from sensorserve.model.card import Column, ModelCard
    from sensorserve.model.file import Model, is_model_file, read_model
    from sensorserve.model.import_weights import read_network
    from sensorserve.model.repository import add_version, check_name
    from sensorserve.model.verify import check_finite
    from sensorserve.serving.offline import warn_if_not_current

    check_name(name)
    if is_model_file(state_dict):
        read_model(state_dict)  # A damaged or newer one gets its own refusal.
        raise SensorserveError(
            f"{state_dict} is a sensorserve model already. Copy it to "
            f"{models / name}/VERSION.safetensors, which keeps its names and scaling."
        )
    network, units = read_network(state_dict, activation.value), parse_units(unit)
    try:
        check_finite(network)
    except OverflowError as error:
        raise SensorserveError(f"{state_dict} cannot be imported: {error}") from error

    def columns(
        side: str, count: int, names: list[str] | None, means: str | None, scales: str | None
    ) -> list[Column]:
        names = names or [f"{'x' if side == 'input' else 'y'}{i + 1}" for i in range(count)]
        if len(names) != count or len(set(names) - {""}) != count:
            raise BadParameter(f"the network needs {count} different names", param_hint=f"--{side}")
        mean = _parse_numbers(means, count, 0, f"--{side}-mean")
        scale = _parse_numbers(scales, count, 1, f"--{side}-scale")
        if min(scale) <= 0:
            raise BadParameter("a scale must be above 0", param_hint=f"--{side}-scale")
        return [
            Column(name=n, unit=units.pop(n, None), mean=m, scale=s)
            for n, m, s in zip(names, mean, scale, strict=True)
        ]

    card = ModelCard(
        activation=activation.value,
        inputs=columns("input", network.input.in_features, inputs, input_mean, input_scale),
        outputs=columns("output", network.output.out_features, outputs, output_mean, output_scale),
        description=description,
        missing_values=sorted(set(filter(math.isfinite, missing or []))),
    )
    if units:
        raise BadParameter(f"there is no input or output {min(units)!r}", param_hint="--unit")
    path = add_version(models, name, Model(network, card))
    print(f"Wrote {path}")
    warn_if_not_current(path, card)


def _parse_numbers(text: str | None, count: int, default: float, flag: str) -> list[float]:
    try:
        values = [default] * count if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        values = []
    if len(values) != count or not all(abs(value) < 1e38 for value in values):
        raise BadParameter(f"give {count} finite numbers, with commas between", param_hint=flag)
    return values
