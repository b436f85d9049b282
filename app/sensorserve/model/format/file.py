"""The model file: safetensors, with the format version and the card in its metadata."""

import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard
from sensorserve.model.format.graph_json import (
    NeededOp,
    StoredGraph,
    decode_graph,
    encode_graph,
    parse_graph,
)
from sensorserve.model.format.network import MAX_SAMPLES, Network, measure_shapes
from sensorserve.model.format.overflow import with_overflow_limits
from sensorserve.model.format.row_independence import check_rows_are_independent, with_rows_apart
from sensorserve.model.format.upgrade import (
    ACTIVATION_KEY,
    CARD_KEY,
    FORMAT_VERSION,
    GRAPH_KEY,
    VERSION_KEY,
    upgrade,
)
from sensorserve.model.format.whole_numbers import with_whole_numbers
from sensorserve.model.regressor import SensorRegressor
from sensorserve.ops.activations import activation_name

_SAMPLES = "sample.inputs", "sample.outputs"


class ModelFileError(SensorserveError):
    """A file is not a usable model."""


@dataclass(frozen=True)
class Model:
    """The contents of a model file."""

    network: Network
    card: ModelCard


def encode_model(model: Model) -> bytes:
    """Returns the bytes of the model's file, in the current format."""
    network, card = model.network, msgspec.json.encode(model.card).decode()
    metadata = {VERSION_KEY: str(FORMAT_VERSION), CARD_KEY: card}
    if network.regressor:
        metadata[ACTIVATION_KEY] = activation_name(network.regressor.activation) or ""
        tensors = network.regressor.state_dict()
    else:
        metadata[GRAPH_KEY], tensors = encode_graph(network.reference)
        tensors |= zip(_SAMPLES, (network.inputs, network.outputs), strict=True)
    return safetensors.torch.save({k: v.contiguous() for k, v in tensors.items()}, metadata)


def is_model_file(path: Path) -> bool:
    """Returns whether the file claims to be a model file, of any format version."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return VERSION_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def read_model(path: Path, provide: Callable[[NeededOp], None] = lambda _: None) -> Model:
    """Reads a model. `provide` is asked to register each plug-in op that it calls."""
    with _opened(path) as file:
        metadata, card = _read_metadata(file)
        # Copies, because these tensors map the file, which may be replaced under us.
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        if ACTIVATION_KEY in metadata:
            return Model(_regressor_network(metadata[ACTIVATION_KEY], tensors, card), card)
        stored = parse_graph(metadata.get(GRAPH_KEY, "{}"))
        for needed in stored.plugins:
            provide(needed)
        network = _graph_network(stored, tensors, card)
        return Model(network, with_overflow_limits(with_whole_numbers(card, network), network))


def read_card(path: Path) -> ModelCard:
    """Reads a model's card, and none of its weights."""
    with _opened(path) as file:
        return _read_metadata(file)[1]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens the file, and turns any failure while it is open into a ModelFileError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise OSError("it is not a regular file")
        path.open("rb").close()  # safetensors reports an unreadable file as a missing one.
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"{path} is not a whole safetensors file: {error}") from error
    except RecursionError as error:
        raise ModelFileError(f"{path} has a card or a graph that is nested too deeply") from error
    except Exception as error:  # torch has many ways to refuse a tensor's shape.
        reason = str(error).partition("\n")[0][:600] or type(error).__name__
        raise ModelFileError(f"{path} is not a usable model: {reason}") from error


def _read_metadata(file: Any) -> tuple[dict[str, str], ModelCard]:
    metadata = upgrade(file.metadata() or {})
    return metadata, msgspec.json.decode(metadata.get(CARD_KEY, "{}"), type=ModelCard)


def _graph_network(stored: StoredGraph, tensors: dict[str, Tensor], card: ModelCard) -> Network:
    row = (len(card.inputs),) if card.network_window == 1 else (card.window, len(card.inputs))
    inputs, outputs = (tensors.get(name, torch.empty(0)) for name in _SAMPLES)
    _check_sample(_SAMPLES[0], inputs, row, card.input_dtype, gaps=not card.fill_missing)
    _check_sample(_SAMPLES[1], outputs, (len(card.outputs),), card.output_dtype, gaps=False)
    if not 1 <= len(inputs) == len(outputs) <= MAX_SAMPLES:
        raise ValueError(f"it should have 1 to {MAX_SAMPLES} sample rows, each with its outputs")
    graph = decode_graph(stored, tensors)
    measure_shapes(graph, inputs)
    (output,) = graph.outputs
    if (output.shape, output.dtype) != ((None, len(card.outputs)), outputs.dtype):
        values = f"{len(card.outputs)} {card.output_dtype} values"
        raise ValueError(f"its graph should give {values} for each row")
    network = Network(with_rows_apart(graph), inputs, outputs)
    check_rows_are_independent(network)
    return network


def _check_sample(name: str, rows: Tensor, shape: tuple[int, ...], dtype: str, gaps: bool) -> None:
    unusable = rows.isinf() if gaps else ~rows.isfinite()
    if rows.shape[1:] != shape or rows.dtype != getattr(torch, dtype) or unusable.any():
        raise ValueError(f"{name} should be finite {dtype} rows of shape {list(shape)}")


def _regressor_network(activation: str, tensors: dict[str, Tensor], card: ModelCard) -> Network:
    if card.network_window != 1 or card.is_typed:
        raise ValueError("a SensorRegressor has no window, and takes and gives only numbers")
    if "input.bias" not in tensors:
        raise ValueError("input.bias is missing")
    width, depth = tensors["input.bias"].numel(), max(1, len(tensors) // 2 - 1)
    with torch.device("meta"):  # Allocates nothing, and leaves the random generator alone.
        network = SensorRegressor(len(card.inputs), width, len(card.outputs), depth, activation)
    expected = network.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors or name not in expected:
            raise ValueError(f"{name} is {'missing' if name in expected else 'unexpected'}")
        tensor, shape = tensors[name], expected[name].shape
        if tensor.shape != shape or tensor.dtype != torch.float32:
            raise ValueError(
                f"{name} should be float32 {list(shape)}, not {tensor.dtype} {list(tensor.shape)}"
            )
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    network.load_state_dict(tensors, assign=True)
    return Network.from_regressor(network)
