"""`sensorserve import` adds a model that was trained elsewhere to the model folder."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import Activation, Description, Models, Name
from sensorserve.cli.reading import duration_flag, for_models, read_files, reads_files
from sensorserve.cli.release import Stage, announce
from sensorserve.cli.show import format_number, format_share, print_table
from sensorserve.errors import SensorserveError
from sensorserve.tables.options import ReadOptions, parse_sentinels

if TYPE_CHECKING:
    from sensorserve.inference.predictor import Predictor, Runner
    from sensorserve.model.card import ModelCard
    from sensorserve.model.format.file import Model

log = logging.getLogger(__name__)

_STATE_DICT_HINT = (
    "Check the scaling flags and the activation. A state dict does not say how its layers are "
    "joined, so for anything but a plain MLP use sensorserve.save, or import a .pt2."
)
_FILE = (
    "An .onnx file; LightGBM's .txt; XGBoost's .json or .ubj; a .pt2 from torch.export.save; or a "
    "state dict. Opening a .pt2 can run code, so trust it as you would a script."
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
    category: Annotated[
        list[str] | None,
        Option(metavar="NAME=LABEL,...", help="A category's labels, by index. Repeatable."),
    ] = None,
    period: Annotated[
        str | None, Option(metavar="TIME", help="The time between two rows, such as 1m.")
    ] = None,
    window: Annotated[
        int | None,
        Option(min=1, metavar="ROWS", help="For an ONNX file: the length of its time axis."),
    ] = None,
    no_fill_missing: Annotated[
        bool, Option("--no-fill-missing", help="Give the network NaN for a missing reading.")
    ] = False,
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
            metavar="IO.npz",
            help="Refuse it unless it gives these `outputs` for these `inputs`. A state dict "
            "needs it.",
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

    from sensorserve.cli import import_columns as columns
    from sensorserve.cli.import_kinds import ImportRequest, read_file
    from sensorserve.inference.loading.prepare import compile_and_check
    from sensorserve.model.format.file import Model, is_model_file, read_card
    from sensorserve.registry.folder import check_name
    from sensorserve.registry.promotion import publish
    from sensorserve.training.provenance import with_sentinels

    check_name(name)
    scaling = input_mean, input_scale, output_mean, output_scale
    if file.is_file() and is_model_file(file):
        read_card(file)  # A damaged or newer one gets its own refusal.
        if not (calibrate or verify) or any((activation, *scaling)):
            raise SensorserveError(
                f"{file} is a sensorserve model already. Copy it to "
                f"{models / name}/VERSION.safetensors, which keeps its names and scaling. Or give "
                "--calibrate or --verify, without an activation or scaling."
            )
    seconds = duration_flag(period, "--period", zero=False)
    request = ImportRequest(
        path=file,
        inputs=columns.ColumnFlags("input", inputs, input_mean, input_scale),
        outputs=columns.ColumnFlags("output", outputs, output_mean, output_scale),
        categories=category or [],
        no_fill_missing=no_fill_missing,
        window=window,
        activation=activation,
        verify=verify,
        options=options,
    )
    model = read_file(request)
    card = columns.with_scaled_outputs(model.card, request.outputs)
    card = replace(
        columns.with_units(card, options.units),
        description=description or card.description,
        period=seconds or card.period,
    )
    if not calibrate:
        _check_missing_flags(options, card)
    card = with_sentinels(card, options)
    if verify or calibrate:
        predictor = compile_and_check(name, 0, Model(model.network, card)).predictor
        if verify:
            card = _verified(Model(model.network, card), predictor, verify)
        if calibrate:
            card = _calibrated(card, predictor.run, calibrate, options)
    failures = _failed_checks(card, models, name, calibrated=bool(calibrate))
    card = replace(card, failed_checks=failures)
    path, is_candidate = publish(models, name, Model(model.network, card), stage=stage)
    announce(path, is_candidate=is_candidate)


def _check_missing_flags(options: ReadOptions, card: "ModelCard") -> None:
    """Refuses a --missing that the card cannot hold, and that no file is read with."""
    for text in options.missing:
        alone = ReadOptions(missing=(text,))
        own = (alone.sentinels_of(column.name) for column in card.inputs + card.outputs)
        if not (parse_sentinels([text]) or any(own) or text.lower() in ("nan", "inf", "-inf")):
            message = f"{text!r} is not a number, nor COLUMN=NUMBER for an input or output"
            raise BadParameter(message, param_hint="--missing")


def _verified(model: "Model", predictor: "Predictor", path: Path) -> "ModelCard":
    """Returns the card marked as verified, or refuses the model or the file of known outputs."""
    from msgspec.structs import replace

    from sensorserve.convert.from_state_dict import require_telling_rows
    from sensorserve.convert.known_outputs import check_known_outputs

    # Only a state dict's network is a guess. Any other came with its own activations.
    guessed = None if model.card.verified else model.network.regressor
    hint = "Check the scaling flags." if guessed is None else _STATE_DICT_HINT
    difference = check_known_outputs(predictor, path, hint)
    if guessed is not None:
        require_telling_rows(guessed, model.card, path)
    log.info("It matches %s to %.1e", path, difference)
    return replace(model.card, verified=True)


def _failed_checks(card: "ModelCard", models: Path, name: str, *, calibrated: bool) -> list[str]:
    """Returns why it may not go live. What `train` found in a model file still stands."""
    from sensorserve.registry.open import open_own_live
    from sensorserve.registry.safeguards import lost_safeguards
    from sensorserve.training.mean_check import failures_against_mean

    live = open_own_live(models, name)
    failures = [*card.failed_checks] if card.provenance else []
    failures += lost_safeguards(live.card, card) if live else []
    if calibrated or not card.provenance:
        advice = "Check the order and scaling of the columns."
        failures += [f"{text} {advice}" for text in failures_against_mean(card)]
    return list(dict.fromkeys(failures))


def _calibrated(card: "ModelCard", run: "Runner", path: Path, options: ReadOptions) -> "ModelCard":
    from sensorserve.cli.fleets import several_assets
    from sensorserve.tables.reshape.concat import combine
    from sensorserve.training.calibration.imported import calibrate
    from sensorserve.training.data.screening import screen

    tables = read_files([path], for_models(options.with_sentinels_of(card), card))
    history = combine(tables)
    inputs, outputs = (
        [c.name for c in side if not c.is_discrete and history.table.get(c.name)]
        for side in (card.inputs, card.outputs)
    )
    screen(history, inputs, outputs, options, can_select=False)
    if (mixed := several_assets(history, card, options)) and card.window > 1:
        raise mixed
    if mixed:
        log.info("Neither a period nor limits over time are learnt. %s", mixed.with_hint())
    card = calibrate(card, run, history, path.name, in_series=not mixed)
    accuracy = card.accuracy
    assert accuracy is not None
    rows = []
    for i, column in enumerate(card.outputs):
        figures: list[float | None] = [None] * 5
        if errors := accuracy.outputs.get(name := column.name):
            of_mean = accuracy.baselines["mean"][name].mae
            margin = card.margins.complete[i] if card.margins and not column.is_discrete else None
            figures = [errors.mae, errors.rmse, errors.bias, margin, of_mean]
            if of_mean <= errors.mae:
                log.warning("For %s it loses to the mean.", name)
        right = format_share(accuracy.share_right.get(name))
        rows.append([name, *map(format_number, figures), right])
    headers = ["Output", "MAE", "RMSE", "Bias", "90% interval ±", "The mean's MAE", "Right"]
    width = len(headers) - (not accuracy.share_right)
    print_table(headers[:width], [row[:width] for row in rows], left=(0,))
    return card
