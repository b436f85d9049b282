"""The model file: safetensors, with the format version and the card in its metadata."""

import stat
from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard
from sensorserve.model.regressor import SensorRegressor

FORMAT_VERSION = 1
_VERSION_KEY = "sensorserve.format_version"
_CARD_KEY = "sensorserve.card"


class ModelFileError(SensorserveError):
    """A file is not a usable model."""


@dataclass(frozen=True)
class Model:
    network: SensorRegressor
    card: ModelCard


def encode_model(model: Model) -> bytes:
    state = model.network.state_dict()
    tensors = {name: value.to("cpu", torch.float32).contiguous() for name, value in state.items()}
    card = msgspec.json.encode(model.card).decode()
    return safetensors.torch.save(tensors, {_VERSION_KEY: str(FORMAT_VERSION), _CARD_KEY: card})


def is_model_file(path: Path) -> bool:
    """Returns whether the file claims to be a model file, of any format version."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _VERSION_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def read_model(path: Path) -> Model:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise OSError("it is not a regular file")
        path.open("rb").close()  # safetensors reports an unreadable file as a missing one.
        with safetensors.safe_open(path, "pt") as file:
            card = _read_card(file.metadata() or {})
            # Copies, because these tensors map the file, which may be replaced under us.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        return Model(_network(tensors, card), card)
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"{path} is not a whole safetensors file: {error}") from error
    except RecursionError as error:
        raise ModelFileError(f"{path} has a card that is nested too deeply") from error
    except Exception as error:  # torch has many ways to refuse a tensor's shape.
        reason = str(error).partition("\n")[0][:300] or type(error).__name__
        raise ModelFileError(f"{path} is not a usable model: {reason}") from error


def _read_card(metadata: dict[str, str]) -> ModelCard:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError("it has no sensorserve format version; use `sensorserve import`")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"its format version is {version[:20]!r}, and this release reads {FORMAT_VERSION}; "
            "upgrade sensorserve"
        )
    return msgspec.json.decode(metadata.get(_CARD_KEY, "{}"), type=ModelCard)


def _network(tensors: dict[str, Tensor], card: ModelCard) -> SensorRegressor:
    if "input.bias" not in tensors:
        raise ValueError("input.bias is missing")
    width, depth = tensors["input.bias"].numel(), max(1, len(tensors) // 2 - 1)
    with torch.device("meta"):  # Allocates nothing, and leaves the random generator alone.
        network = SensorRegressor(
            len(card.inputs), width, len(card.outputs), depth, card.activation
        )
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
    return network
