"""The network and its gradients in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from sensorserve.ops.activations import ACTIVATIONS


def forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], code: int, activate_input: bool
) -> Tensor:
    activate = ACTIVATIONS[code].function
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = functional.linear(activate(x) if i or activate_input else x, weight, bias)
    return x


def backward(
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
