"""Defines `fused_mlp`, which splits a network that is too large for one kernel call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops import autocast
from sensorserve.ops.activations import ACTIVATIONS, activation_code
from sensorserve.ops.mlp.arguments import MAX_LAYERS, MAX_WIDTH, check_layers
from sensorserve.ops.registry import Op


def fused_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], activation: str
) -> Tensor:
    """Runs linear layers with `activation` between them, and none after the last.

    x is [..., inputs], each weight [outputs, inputs] and each bias [outputs], as in `nn.Linear`.
    `activation` is "relu", "elu", "silu", "sigmoid", "tanh", "gelu" or "gelu_tanh". Up to 16 layers
    of up to 1,024 units take one kernel call; a larger network takes several.
    """
    code = activation_code(activation)
    x, *layers = autocast.narrow(x, *weights, *biases)
    weights, biases = layers[: len(weights)], layers[len(weights) :]
    if len(weights) <= MAX_LAYERS and not any(map(_is_wide, weights)):
        return FUSED_MLP(x, weights, biases, code, False)
    check_layers(x, weights, biases)
    if x.dtype in (torch.float16, torch.bfloat16):  # What passes between calls must not be rounded.
        wide = [[tensor.float() for tensor in tensors] for tensors in (weights, biases)]
        return _in_several_calls(x.float(), wide[0], wide[1], code).to(x.dtype)
    return _in_several_calls(x, weights, biases, code)


def _in_several_calls(x: Tensor, weights: list[Tensor], biases: list[Tensor], code: int) -> Tensor:
    start = 0
    while start < len(weights):
        end = start + 1
        if _is_wide(weights[start]):
            x = _wide_layer(x, weights[start], biases[start], code, start > 0)
        else:
            while end < min(len(weights), start + MAX_LAYERS) and not _is_wide(weights[end]):
                end += 1
            x = FUSED_MLP(x, weights[start:end], biases[start:end], code, start > 0)
        start = end
    return x


def _is_wide(weight: Tensor) -> bool:
    shape = weight.shape
    return len(shape) == 2 and (shape[0] > MAX_WIDTH or shape[1] > MAX_WIDTH)


def _wide_layer(x: Tensor, weight: Tensor, bias: Tensor, code: int, activate_input: bool) -> Tensor:
    """Runs a layer that is wider than MAX_WIDTH as several calls, one for each block of weights.

    The kernels apply the activation, so that a row's result has the same bits in any batch.
    """
    outputs = []
    for n in range(0, weight.shape[0], MAX_WIDTH):
        rows, offset = weight[n : n + MAX_WIDTH], bias[n : n + MAX_WIDTH]
        total = FUSED_MLP(x[..., :MAX_WIDTH], [rows[:, :MAX_WIDTH]], [offset], code, activate_input)
        for k in range(MAX_WIDTH, weight.shape[1], MAX_WIDTH):
            part, block = x[..., k : k + MAX_WIDTH], rows[:, k : k + MAX_WIDTH]
            no_bias = torch.zeros_like(offset)
            total = total + FUSED_MLP(part, [block], [no_bias], code, activate_input)
        outputs.append(total)
    return torch.cat(outputs, dim=-1)


def _reference(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], code: int, activate_input: bool
) -> Tensor:
    """Returns the network's output. With `activate_input`, x is activated first."""
    activate = ACTIVATIONS[code].function
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = functional.linear(activate(x) if i or activate_input else x, weight, bias)
    return x


def _reference_gradients(
    grad: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    code: int,
    activate_input: bool,
    for_x: bool,
) -> list[Tensor]:
    """Returns each layer's weight and bias gradients, followed by that of x if `for_x`."""
    activation = ACTIVATIONS[code]
    before = [x.reshape(-1, x.shape[-1])]  # Each layer's input, before and after its activation.
    after = [activation.function(before[0]) if activate_input else before[0]]
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        before.append(functional.linear(after[-1], weight, bias))
        after.append(activation.function(before[-1]))
    grad = grad.reshape(-1, grad.shape[-1])
    grads: list[Tensor] = []
    for i in reversed(range(len(weights))):
        grads[:0] = grad.t() @ after[i], grad.sum(0)
        grad = grad @ weights[i]
        if i or activate_input:
            grad = activation.backward(grad, before[i])
    return [*grads, grad.reshape(x.shape)] if for_x else grads


def _fake(x: Tensor, weights: list[Tensor], biases: list[Tensor], *_: Any) -> Tensor:
    check_layers(x, weights, biases)
    return x.new_empty((*x.shape[:-1], weights[-1].shape[0]))


def _fake_backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], biases: list[Tensor], *options: Any
) -> list[Tensor]:
    layers = [tensor for layer in zip(weights, biases, strict=True) for tensor in layer]
    return [x.new_empty(tensor.shape) for tensor in ([*layers, x] if options[-1] else layers)]


def _backward(needs: Sequence[bool], grad: Tensor, x: Tensor, *saved: Any) -> tuple[Any, ...]:
    *layers, code, activate_input = saved
    count = len(layers)
    weights, biases = layers[: count // 2], layers[count // 2 :]
    grads = _FUSED_MLP_BACKWARD(grad, x, weights, biases, code, activate_input, needs[0])
    return grads[count] if needs[0] else None, grads[0:count:2], grads[1:count:2]


_NETWORK = "Tensor x, Tensor[] weights, Tensor[] biases, int activation, bool activate_input"
FUSED_MLP: Op[Tensor] = Op(
    f"fused_mlp({_NETWORK}) -> Tensor",
    fake=_fake,
    reference=_reference,
    keep=lambda _, x, weights, biases, *options: ((x, *weights, *biases), options),
    backward=_backward,
)
_FUSED_MLP_BACKWARD: Op[list[Tensor]] = Op(
    f"fused_mlp_backward(Tensor grad, {_NETWORK}, bool for_x) -> Tensor[]",
    fake=_fake_backward,
    reference=_reference_gradients,
)
