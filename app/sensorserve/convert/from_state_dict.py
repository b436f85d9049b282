"""Loads weights trained elsewhere into a SensorRegressor. Nothing in the file is executed."""

import re
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.common.arrays import Float64Array
from sensorserve.convert.known_outputs import TOLERANCE, read_known_outputs, relative_differences
from sensorserve.errors import SensorserveError
from sensorserve.model.card import ModelCard, means_and_scales, plain_columns
from sensorserve.model.format.file import Model, ModelFileError
from sensorserve.model.format.network import Network
from sensorserve.model.regressor import SensorRegressor, linear_layers

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_REGRESSOR_LAYER = re.compile(r"(?:.*\.)?(?:(input)|hidden\.(\d+)|(output))")
_Activation = Callable[[Tensor], Tensor]
# The activations that a state dict may have been trained with.
_RIVALS: dict[str, _Activation] = {
    "ReLU": functional.relu,
    "LeakyReLU": functional.leaky_relu,
    "ELU": functional.elu,
    "SiLU": functional.silu,
    "GELU": functional.gelu,
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
}
_MAX_ROWS, _PROBE_ROWS = 4096, 256


def read_state_dict(path: Path, activation: str) -> Model:
    """Reads a file of linear layers' weights as an MLP with this activation."""
    try:
        state, in_order = _load(path)
        network = Network.from_regressor(_build(_layers(state, in_order), activation))
        if not network.outputs.isfinite().all():
            raise ValueError("its outputs overflow float32")
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise ModelFileError(f"{path} cannot be imported: {error}") from error
    sizes = network.inputs.shape[1], network.outputs.shape[1]
    inputs, outputs = map(plain_columns, "xy", sizes)
    return Model(network, ModelCard(inputs=inputs, outputs=outputs))


def require_telling_rows(network: SensorRegressor, card: ModelCard, path: Path) -> None:
    """Refuses a file of known outputs that a network with another activation would match too.

    It allows that only if the two networks also agree on readings all around the file's.
    """
    readings = read_known_outputs(path)[0].astype(float).reshape(-1, len(card.inputs))
    mean, scale = means_and_scales(card.inputs)
    rows = np.unique((readings - mean) / scale, axis=0)
    rows = rows[:: 1 + len(rows) // _MAX_ROWS]
    noise = np.random.default_rng(0).normal(size=(_PROBE_ROWS, len(card.inputs)))
    probes = rows.mean(axis=0) + np.maximum(rows.std(axis=0), 1) * noise

    def difference(x: Float64Array, rival: _Activation) -> float:
        ours, theirs = (_outputs(network, card, x, each) for each in (network.activation, rival))
        return float(relative_differences(card.outputs, theirs, ours).max())

    for name, rival in _RIVALS.items():
        if difference(rows, rival) <= TOLERANCE and difference(probes, rival) > 10 * TOLERANCE:
            raise SensorserveError(
                f"{path} does not prove which activation the network has: with {name} it would "
                "give the same outputs for those rows, but not for others.",
                hint="Save more rows, spread over the whole range of every input.",
            )


@torch.no_grad()
def _outputs(
    network: SensorRegressor, card: ModelCard, scaled: Float64Array, activation: _Activation
) -> Float64Array:
    """Returns the predictions, in float64, of the network's layers with this activation."""
    x = torch.from_numpy(scaled)
    for i, layer in enumerate(linear_layers(network)):
        x = functional.linear(activation(x) if i else x, layer.weight.double(), layer.bias.double())
    mean, scale = means_and_scales(card.outputs)
    return np.asarray(x.numpy() * scale + mean)


def _load(path: Path) -> tuple[Mapping[str, Tensor], bool]:
    """Returns the file's tensors, and whether its format keeps their order."""
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            try:
                return safetensors.torch.load(path.read_bytes()), False
            except (safetensors.SafetensorError, KeyError) as error:
                raise ValueError(f"it is not a whole safetensors file: {error}") from error
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(
                "it is damaged, or holds objects other than tensors, which are never loaded. "
                "Save it with torch.save(model.state_dict(), path)"
            ) from error
    if isinstance(state, Mapping):
        state = next((state[k] for k in _CHECKPOINT_KEYS if isinstance(state.get(k), dict)), state)
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    ):
        raise ValueError(
            "it is not a state dict. Save it with torch.save(model.state_dict(), path)"
        )
    return state, True


def _layers(state: Mapping[str, Tensor], in_order: bool) -> list[tuple[Tensor, Tensor]]:
    for key, tensor in state.items():
        layer, _, kind = key.rpartition(".")
        has_weight = f"{layer}.weight" in state
        if tensor.dim() != {"weight": 2, "bias": 1}.get(kind) or not has_weight:
            raise ValueError(f"{key!r} is not part of a linear layer; use sensorserve.save")
        if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise ValueError(f"{key!r} is not a dense floating-point tensor")
        if not tensor.float().isfinite().all():
            raise ValueError(f"{key!r} holds NaN, infinity or a value too large for float32")
    names = _order_layers(
        [k.removesuffix(".weight") for k in state if k.endswith(".weight")], in_order
    )
    if len(names) < 2:
        raise ValueError(f"a network needs at least two linear layers, and it has {len(names)}")
    layers: list[tuple[Tensor, Tensor]] = []
    for name in names:
        weight = state[f"{name}.weight"]
        bias = state.get(f"{name}.bias", torch.zeros(len(weight)))
        if len(bias) != len(weight) or (layers and weight.shape[1] != len(layers[-1][0])):
            raise ValueError(f"the shape of {name!r} does not fit its bias or the layer before it")
        layers.append((weight, bias))
    return layers


def _order_layers(names: list[str], in_order: bool) -> list[str]:
    if all(matches := [_REGRESSOR_LAYER.fullmatch(name) for name in names]):
        ranked = [(bool(m[3]), not m[1], int(m[2] or 0), m[0]) for m in matches if m]
        return [name for *_, name in sorted(ranked)]
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
        names = sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
    elif not in_order:
        raise ValueError(f"the names {names[:6]} do not give the layers' order; use torch.save")
    for before, after in pairwise(names):
        parent, dot, index = before.rpartition(".")
        if index.isdecimal() and after == f"{parent}{dot}{int(index) + 1}":
            raise ValueError(f"there is no activation between the layers {before!r} and {after!r}")
    return names


def _build(layers: list[tuple[Tensor, Tensor]], activation: str) -> SensorRegressor:
    """Copies the layers into a SensorRegressor as wide as the widest hidden layer.

    Narrower layers are padded with zeros, which is exact: every activation keeps 0 at 0.
    """
    width = max(len(bias) for _, bias in layers[:-1])
    inputs, outputs = layers[0][0].shape[1], len(layers[-1][1])
    network = SensorRegressor(inputs, width, outputs, len(layers) - 1, activation)
    network.requires_grad_(False)
    for layer, (weight, bias) in zip(linear_layers(network), layers, strict=True):
        layer.weight.zero_()[: weight.shape[0], : weight.shape[1]] = weight.detach()
        layer.bias.zero_()[: len(bias)] = bias.detach()
    return network
