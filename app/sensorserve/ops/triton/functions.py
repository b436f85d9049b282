"""Defines `torch.ops.sensorserve_triton.*`, behind the signatures of the public ops."""

from math import prod
from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import triton_op

from sensorserve.ops.activations import NO_ACTIVATION, activation_code
from sensorserve.ops.matmul import LINEAR_ACT, check_linear
from sensorserve.ops.sums import sum_to
from sensorserve.ops.triton import kernels
from sensorserve.torch_internals import is_fake

# With TRITON_INTERPRET=1 the kernels run on the CPU, on tensors of any device.
INTERPRETED = not isinstance(kernels.linear_kernel, triton.JITFunction)
# torch 2.11 refuses to wrap an interpreted kernel.
_wrap: Any = (lambda kernel: kernel) if INTERPRETED else torch.library.wrap_triton
BLOCK, TILE, DEPTH = 1024, 64, 32


def relu(x: Tensor) -> Any:
    """Runs `ops.relu` on Triton."""
    return _activation(x, activation_code("relu"), 1.0)


def elu(x: Tensor, alpha: float = 1.0) -> Any:
    """Runs `ops.elu` on Triton."""
    return _activation(x, activation_code("elu"), alpha)


def silu(x: Tensor) -> Any:
    """Runs `ops.silu` on Triton."""
    return _activation(x, activation_code("silu"), 1.0)


def linear_act(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Any:
    """Runs `ops.linear_act` on Triton, or natively for an activation that it lacks."""
    if activation not in ("relu", "elu", "silu"):
        return LINEAR_ACT(x, weight, bias, activation_code(activation))
    check_linear(x, weight, bias)
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    y = _linear(rows, weight, bias, activation_code(activation))
    return y.reshape(*x.shape[:-1], weight.shape[0])


def _device_guard(x: Tensor) -> Any:
    """Returns a context that makes x's GPU current, since Triton launches on the current device.

    For a CPU tensor it does nothing, and also while tracing, when the compiler sets the device.
    """
    return torch.cuda.device(x.device if x.is_cuda and not is_fake(x) else -1)


@triton_op("sensorserve_triton::activation", mutates_args=())
def _activation(x: Tensor, code: int, alpha: float) -> Tensor:
    y, count = x.new_empty(x.shape), x.numel()
    with _device_guard(x):
        grid = (triton.cdiv(count, BLOCK),)
        _wrap(kernels.activation_kernel)[grid](x.contiguous(), y, count, alpha, code, BLOCK)
    return y


@triton_op("sensorserve_triton::activation_backward", mutates_args=())
def _activation_backward(grad: Tensor, x: Tensor, code: int, alpha: float) -> Tensor:
    x_grad, count = x.new_empty(x.shape), x.numel()
    with _device_guard(x):
        _wrap(kernels.activation_backward_kernel)[(triton.cdiv(count, BLOCK),)](
            grad.contiguous(), x.contiguous(), x_grad, count, alpha, code, BLOCK
        )
    return x_grad


@triton_op("sensorserve_triton::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, code: int) -> Tensor:
    (rows, inputs), outputs = x.shape, weight.shape[0]
    y = x.new_empty((rows, outputs))
    tensors = (x, weight, weight if bias is None else bias.contiguous(), y)
    layout = (rows, outputs, inputs, *x.stride(), *weight.stride())
    with _device_guard(x):
        grid = (triton.cdiv(rows, TILE) * triton.cdiv(outputs, TILE),)
        _wrap(kernels.linear_kernel)[grid](*tensors, *layout, bias is not None, code, TILE, DEPTH)
    return y


def _save_activation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.options = inputs
    ctx.save_for_backward(x)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.code = inputs
    ctx.save_for_backward(*tensors)


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight, bias = ctx.saved_tensors
    if ctx.code != NO_ACTIVATION:
        grad = _activation_backward(grad, _linear(x, weight, bias, NO_ACTIVATION), ctx.code, 1.0)
    needs = ctx.needs_input_grad
    return (
        _linear(grad, weight.t(), None, NO_ACTIVATION) if needs[0] else None,
        _linear(grad.t(), x.t(), None, NO_ACTIVATION) if needs[1] else None,
        sum_to(grad, bias.shape) if needs[2] else None,
        None,
    )


def _no_second_derivative(*_: Any) -> None:
    raise RuntimeError("The Triton back end has no second derivatives; use the native one")


_activation.register_autograd(
    lambda ctx, grad: (_activation_backward(grad, *ctx.saved_tensors, *ctx.options), None, None),
    setup_context=_save_activation,
)
_activation_backward.register_autograd(_no_second_derivative)
_linear.register_autograd(_linear_gradients, setup_context=_save_linear)
