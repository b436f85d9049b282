"""`sensorserve import` adds a model that was trained elsewhere to the model folder."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import Activation, Description, Models, Name
from sensorserve.cli.reading import read_files, reads_files
from sensorserve.cli.release import Stage, announce
from sensorserve.cli.show import format_number, print_table
from sensorserve.errors import SensorserveError
from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.inference.predictor import Runner
    from sensorserve.model.card import Column, ModelCard
    from sensorserve.model.format.file import Model

log = logging.getLogger(__name__)

_STATE_DICT_HINT = (
    "Check the scaling flags and the activation. A state dict does not say how its layers are "
    "joined, so for anything but a plain MLP use sensorserve.save, or import a .pt2."
)
_FILE = (
    "A state dict, from torch.save or safetensors; or a .pt2 from torch.export.save. Opening a "
    ".pt2 can run code, so trust it as you would a script."
)


def _list_option(text: str, default: str) -> Any:
    return Option(metavar="A,B,...", help=text, show_default=default)


@reads_files
def import_model(
    options: ReadOptions,
    file: Annotated[Path, Argument(metavar="FILE", help=_FILE)],
    name: Name,
    activation: Annotated[
        Activation | None, Option(help="For a state dict: what runs between its linear layers.")
    ] = None,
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
    description: Description = "",
    verify: Annotated[
        Path | None,
        Option(
            metavar="IO.npz", help="Refuse it unless it gives these `outputs` for these `inputs`."
        ),
    ] = None,
    calibrate: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Rows that it was not fitted to, for its ranges and intervals."
        ),
    ] = None,
    stage: Stage = False,
) -> None:
    """Add a model that was trained elsewhere to the model folder."""
    from msgspec.structs import replace

    from sensorserve.convert.known_outputs import check_known_outputs
    from sensorserve.inference.prepare import compile_and_check
    from sensorserve.model.format.file import Model, is_model_file, read_card
    from sensorserve.registry.folder import check_name
    from sensorserve.registry.promotion import publish

    check_name(name)
    scaling = input_mean, input_scale, output_mean, output_scale
    if is_model_file(file):
        read_card(file)  # A damaged or newer one gets its own refusal.
        if not (calibrate or verify) or any((activation, *scaling)):
            raise SensorserveError(
                f"{file} is a sensorserve model already. Copy it to "
                f"{models / name}/VERSION.safetensors, which keeps its names and scaling. Or give "
                "--calibrate or --verify, without an activation or scaling."
            )
    model = _read(file, activation)
    card, units = model.card, dict(options.units)
    if card.margins and (inputs or outputs or units):
        raise SensorserveError(f"{file} is calibrated, so its names and units must stay.")
    card = replace(
        card,
        inputs=_columns("input", card.inputs, inputs, units, *scaling[:2]),
        outputs=_columns("output", card.outputs, outputs, units, *scaling[2:]),
        description=description or card.description,
        missing_values=sorted({*card.missing_values, *_sentinels(options, bool(calibrate))}),
    )
    if units:
        raise BadParameter(f"there is no input or output {min(units)!r}", param_hint="--unit")
    if verify or calibrate:
        predictor = compile_and_check(name, 0, Model(model.network, card)).predictor
        if verify:
            hint = _STATE_DICT_HINT if activation else "Check the scaling flags."
            log.info("It matches %s to %.1e", verify, check_known_outputs(predictor, verify, hint))
            card = replace(card, verified=True)
        if calibrate:
            card = _calibrated(card, predictor.run, calibrate, options)
    path, is_candidate = publish(models, name, Model(model.network, card), stage=stage)
    announce(path, is_candidate=is_candidate)
    if not card.verified:
        log.warning(
            "It is not verified. A state dict does not say how its layers are joined, so they are "
            "taken as a plain MLP with one activation. --verify checks that against known outputs."
        )


def _read(path: Path, activation: Activation | None) -> "Model":
    from sensorserve.convert.from_module import Interface
    from sensorserve.convert.from_pt2 import read_exported
    from sensorserve.convert.from_state_dict import read_state_dict
    from sensorserve.model.format.file import is_model_file, read_model
    from sensorserve.ops.plugins import import_plugins

    if path.suffix.lower() != ".pt2" and not is_model_file(path):
        if activation is None:
            raise BadParameter("a state dict needs it", param_hint="--activation")
        return read_state_dict(path, activation)
    if activation is not None:
        raise BadParameter("a .pt2 holds its own activations", param_hint="--activation")
    for fault in import_plugins():
        log.warning("%s", fault)
    return read_model(path) if is_model_file(path) else read_exported(path, Interface())


def _columns(
    side: str,
    columns: "list[Column]",
    names: list[str] | None,
    units: dict[str, str],
    means: str | None,
    scales: str | None,
) -> "list[Column]":
    """Returns the columns with what the flags say of them. It takes their units out of `units`."""
    from msgspec.structs import replace

    names, count = names or [column.name for column in columns], len(columns)
    if len(names) != count or len(set(names) - {""}) != count:
        raise BadParameter(f"the network needs {count} different names", param_hint=f"--{side}")
    columns = [
        replace(c, name=n, unit=units.pop(n, c.unit)) for c, n in zip(columns, names, strict=True)
    ]
    if means is None and scales is None:
        return columns
    mean = _parse_numbers(means, count, 0, f"--{side}-mean")
    scale = _parse_numbers(scales, count, 1, f"--{side}-scale")
    if min(scale) <= 0:
        raise BadParameter("a scale must be above 0", param_hint=f"--{side}-scale")
    scaled = zip(columns, mean, scale, strict=True)
    return [replace(column, mean=m, scale=s, typical=None) for column, m, s in scaled]


def _sentinels(options: ReadOptions, words_allowed: bool) -> list[float]:
    numbers = []
    for text in options.missing:
        try:
            numbers.append(float(text.replace(",", ".")))
        except ValueError:
            if not words_allowed:
                raise BadParameter(f"{text!r} is not a number", param_hint="--missing") from None
    return list(filter(math.isfinite, numbers))


def _calibrated(card: "ModelCard", run: "Runner", path: Path, options: ReadOptions) -> "ModelCard":
    from sensorserve.evaluation.evaluate import labelled_rows
    from sensorserve.tables.reshape.concat import combine
    from sensorserve.training.calibration.imported import calibrate

    tables = read_files([path], options.with_sentinels(card.missing_values))
    card = calibrate(card, run, labelled_rows(combine(tables), card), path.name)
    assert card.accuracy is not None
    assert card.margins is not None
    rows = []
    for (output, errors), margin in zip(
        card.accuracy.outputs.items(), card.margins.complete, strict=True
    ):
        of_mean = card.accuracy.baselines["mean"][output].mae
        rows.append(
            [output, *map(format_number, (errors.mae, errors.rmse, errors.bias, margin, of_mean))]
        )
        if of_mean <= errors.mae:
            log.warning("For %s it loses to the mean. Check the inputs' order and scaling.", output)
    print_table(
        ["Output", "MAE", "RMSE", "Bias", "90% interval ±", "The mean's MAE"], rows, left=(0,)
    )
    return card


def _parse_numbers(text: str | None, count: int, default: float, flag: str) -> list[float]:
    try:
        values = [default] * count if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        values = []
    if len(values) != count or not all(abs(value) < 1e38 for value in values):
        raise BadParameter(f"give {count} finite numbers, with commas between", param_hint=flag)
    return values
