"""Lists the kinds of file that `sensorserve import` takes, each with its reader."""

import logging
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from typer import BadParameter

from sensorserve.cli.import_columns import ColumnFlags, parse_categories
from sensorserve.cli.options import Activation
from sensorserve.convert.from_module import Interface
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import Model, ModelFileError, is_model_file, read_model
from sensorserve.tables.options import ReadOptions, parse_sentinels

log = logging.getLogger(__name__)

_VERIFY_HINT = (
    "Where the model was trained, take some dozens of varied rows x, in the units that callers "
    "will send, and its predictions y for them. Save both with "
    'numpy.savez("io.npz", inputs=x, outputs=y), and give --verify io.npz.'
)
_NAMES_HINT = "Give --input and --output once for each column, in the order of the tensors."
# A refusal may name an argument of `sensorserve.save`, for which this command has a flag.
_FLAG_HINTS = {
    "by a Category": "Give --input for each input, and --category NAME=LABEL,... for that one.",
    "`inputs`": _NAMES_HINT,
    "`outputs`": _NAMES_HINT,
    "fill_missing=False": "The flag for that is --no-fill-missing.",
}


@dataclass(frozen=True, kw_only=True)
class ImportRequest:
    """Holds the file to import, and the flags that its reader may need."""

    path: Path
    inputs: ColumnFlags
    outputs: ColumnFlags
    categories: list[str]  # Each --category, as it was typed.
    no_fill_missing: bool
    window: int | None
    activation: Activation | None
    verify: Path | None
    options: ReadOptions

    def interface(self) -> Interface:
        """Returns the names, labels and sentinels as `sensorserve.save` would be given them."""
        names = [*(self.inputs.names or ()), *(self.outputs.names or ())]
        categories = parse_categories(self.categories, names)
        return Interface(
            inputs=self.inputs.with_labels(categories),
            outputs=self.outputs.with_labels(categories),
            missing=parse_sentinels(self.options.missing),
            fill_missing=not self.no_fill_missing,
        )


@dataclass(frozen=True)
class FileKind:
    """Describes one kind of file. Its reader applies the columns' names and the inputs' scaling."""

    name: str
    read: Callable[[ImportRequest], Model]
    suffixes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # Which it takes of those that are not for every kind.
    recognises: Callable[[Path], bool] = lambda _: False  # By its content, whatever its name.


def read_file(request: ImportRequest) -> Model:
    """Returns the model in a file of any kind that we take."""
    kind = _kind_of(request.path)
    given = {
        "--activation": request.activation,
        "--category": request.categories,
        "--no-fill-missing": request.no_fill_missing,
        "--window": request.window,
    }
    for flag in (flag for flag, value in given.items() if value and flag not in kind.flags):
        takers = " or ".join(other.name for other in KINDS if flag in other.flags)
        raise BadParameter(f"it is only for {takers}", param_hint=flag)
    try:
        return kind.read(request)
    except SensorserveError as error:
        if hint := next((text for words, text in _FLAG_HINTS.items() if words in str(error)), ""):
            raise SensorserveError(str(error), hint=hint) from error
        raise


def _kind_of(path: Path) -> FileKind:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise OSError("it is not a regular file")
        for kind in KINDS:
            if kind.recognises(path) or path.suffix.lower() in kind.suffixes:
                return kind
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    kinds = (f"{k.name} ({', '.join(k.suffixes)})" if k.suffixes else k.name for k in KINDS)
    raise ModelFileError(
        f"{path} is not a kind of file that can be imported. The kinds are: {'; '.join(kinds)}."
    )


def _read_model_file(request: ImportRequest) -> Model:
    _import_plugins()
    model = read_model(request.path)
    renames = request.inputs.names or request.outputs.names or request.options.units
    if (model.card.margins or model.card.accuracy) and renames:
        raise SensorserveError(f"{request.path} is calibrated, so its names and units must stay.")
    return _named(model, request)


def _read_exported(request: ImportRequest) -> Model:
    from sensorserve.convert.from_pt2 import read_exported

    interface = request.interface()
    _import_plugins()
    return read_exported(request.path, interface, request.inputs.scaler)


def _read_trees(library: str, request: ImportRequest) -> Model:
    from sensorserve.convert.trees.to_model import read_trees

    return read_trees(request.path, library, request.interface(), request.inputs.scaled)


def _starts_with(pattern: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(64)))


def _read_onnx(request: ImportRequest) -> Model:
    try:
        from sensorserve.convert.onnx.from_onnx import read_onnx
    except ImportError as error:
        raise SensorserveError(
            f"Importing ONNX needs the package {error.name}. Install the extra: "
            "pip install '.[onnx]'"
        ) from error
    return read_onnx(request.path, request.interface(), request.window, request.inputs.scaled)


def _read_state_dict(request: ImportRequest) -> Model:
    from sensorserve.convert.from_state_dict import read_state_dict

    if request.activation is None:
        raise BadParameter("a state dict needs it", param_hint="--activation")
    model = read_state_dict(request.path, request.activation)  # A damaged one is refused first.
    if request.verify is None:
        raise SensorserveError(
            "A state dict is imported only with --verify, since it does not say which activations "
            "the network has, or how its layers are joined.",
            hint=_VERIFY_HINT,
        )
    return _named(model, request)


def _holds_tensors(path: Path) -> bool:
    """Returns whether the file starts as one from safetensors or `torch.save` does."""
    with path.open("rb") as file:
        start = file.read(512)
    is_archive = start.startswith(b"PK") and b"/data.pkl" in start
    return is_archive or start[4:9] == b"\0\0\0\0{" or b"\x8a\x0al\xfc\x9cF" in start[:20]


def _named(model: Model, request: ImportRequest) -> Model:
    """Returns the model with the flags' names for its columns, and their scaling of its inputs."""
    inputs = request.inputs.scaled(request.inputs.renamed(model.card.inputs))
    outputs = request.outputs.renamed(model.card.outputs)
    return Model(model.network, replace(model.card, inputs=inputs, outputs=outputs))


def _import_plugins() -> None:
    from sensorserve.ops.plugins import import_plugins

    for fault in import_plugins():
        log.warning("%s", fault)


# A file is of the first kind that fits it.
KINDS = (
    FileKind("a sensorserve model file", _read_model_file, recognises=is_model_file),
    FileKind(
        "a torch.export program", _read_exported, (".pt2",), ("--category", "--no-fill-missing")
    ),
    FileKind(
        "a LightGBM model",
        partial(_read_trees, "lightgbm"),
        (".txt",),
        ("--category", "--no-fill-missing"),
        partial(_starts_with, rb"tree\s+version="),
    ),
    FileKind(
        "an XGBoost model",
        partial(_read_trees, "xgboost"),
        (".json", ".ubj"),
        ("--category", "--no-fill-missing"),
        partial(_starts_with, rb'\{(L\0{7}\x07|\s*")learner'),
    ),
    FileKind(
        "an ONNX file", _read_onnx, (".onnx",), ("--category", "--no-fill-missing", "--window")
    ),
    FileKind(
        "a state dict",
        _read_state_dict,
        (".pt", ".pth", ".ckpt", ".safetensors"),
        ("--activation",),
        _holds_tensors,
    ),
)
