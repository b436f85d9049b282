"""Defines the activations and `add`, and `define_formula` for any formula in csrc/math/map.h."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from sensorserve import extension
from sensorserve.extension.bindings.tensor_code import DirectCall, decline, formula_call, is_plain
from sensorserve.ops.arguments import check_floating, check_like
from sensorserve.ops.backend import triton_for
from sensorserve.ops.registry import Op
from sensorserve.ops.sums import sum_to
from sensorserve.torch_internals import any_autocast_enabled, any_requires_grad


def relu(x: Tensor) -> Tensor:
    """Returns max(x, 0), element by element."""
    triton = triton_for(x)
    return RELU(x) if triton is None else triton.relu(x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """Returns x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    triton = triton_for(x)
    return ELU(x, alpha) if triton is None else triton.elu(x, alpha)


def silu(x: Tensor) -> Tensor:
    """Returns x * sigmoid(x), element by element."""
    triton = triton_for(x)
    return SILU(x) if triton is None else triton.silu(x)


def sigmoid(x: Tensor) -> Tensor:
    """Returns 1 / (1 + exp(-x)), element by element."""
    return SIGMOID(x)


def tanh(x: Tensor) -> Tensor:
    """Returns the hyperbolic tangent, element by element."""
    return TANH(x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Returns x times the normal distribution function of x, or with "tanh" its approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return GELU(x) if approximate == "none" else GELU_TANH(x)


def add(x: Tensor, y: Tensor) -> Tensor:
    """Adds two floating-point tensors, with PyTorch's broadcasting and type promotion."""
    mixed = isinstance(y, Tensor) and x.dtype != y.dtype
    if mixed and x.is_floating_point() and y.is_floating_point():
        dtype = torch.promote_types(x.dtype, y.dtype)
        if (x.dim() == 0) != (y.dim() == 0):  # A 0-d tensor does not promote the other.
            dtype = x.dtype if x.dim() else y.dtype
        x, y = x.to(dtype), y.to(dtype)
    return ADD(x, y)


class _FormulaOp(Op[Tensor]):
    """Is an op of tensors alone, which skips the dispatcher for plain ones that need no gradient.

    The dispatcher and the checks before it take as long as the kernel does for 20,000 values.
    """

    def __init__(self, schema: str, **parts: Any) -> None:
        super().__init__(schema, **parts)
        self._name = schema.partition("(")[0]
        self._direct: DirectCall = decline  # For arguments like the last ones.
        self._known: dict[tuple[object, ...], DirectCall] = {}

    def __call__(self, *arguments: Any) -> Tensor:
        if not is_dynamo_compiling():
            if (y := self._direct(*arguments)) is not None:
                return y
            if not any_requires_grad(*arguments) and all(map(is_plain, arguments)):
                self._prepare_for(arguments)
        return super().__call__(*arguments)

    def _prepare_for(self, tensors: tuple[Tensor, ...]) -> None:
        modes = torch.is_inference_mode_enabled(), any_autocast_enabled()
        if (key := (*modes, *[(x.dim(), x.is_inference()) for x in tensors])) not in self._known:
            path = extension.load("cpu").path
            self._known[key] = formula_call(path, self._name, tensors) if path else decline
        self._direct = self._known[key]


def define_formula(
    name: str,
    inputs: Sequence[str],
    scalars: Sequence[str],
    reference: Callable[..., Tensor],
    gradient: Callable[..., Tensor],
) -> tuple[Op[Tensor], Op[Tensor]]:
    """Defines a formula's op and its backward op, which gives the gradient of the first input.

    In plain PyTorch these are reference(*inputs, *scalars) and gradient(grad, *inputs, *scalars).
    """
    parameters = ", ".join([*(f"Tensor {n}" for n in inputs), *(f"float {n}" for n in scalars)])
    backward: Op[Tensor] = Op(
        f"{name}_backward(Tensor grad, {parameters}) -> Tensor",
        fake=_fake("grad", *inputs),
        reference=gradient,
    )
    forward: Op[Tensor] = (Op if scalars else _FormulaOp)(
        f"{name}({parameters}) -> Tensor",
        fake=_fake(*inputs),
        reference=reference,
        backward=lambda _, grad, *arguments: (backward(grad, *arguments),),
    )
    return forward, backward


def _fake(*names: str) -> Callable[..., Tensor]:
    def fake(first: Tensor, *rest: Any) -> Tensor:
        check_floating(first, names[0])
        shape = first.shape
        for name, tensor in zip(names[1:], rest, strict=False):
            check_like(tensor, name, first, names[0])
            try:
                shape = torch.broadcast_shapes(shape, tensor.shape)
            except RuntimeError:
                raise RuntimeError(
                    f"{name} has shape {list(tensor.shape)}, "
                    f"which does not broadcast with {list(shape)}"
                ) from None
        return first.new_empty(shape)

    return fake


def _relu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0, grad)


def _elu_gradient(grad: Tensor, x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > 0, grad, grad * alpha * x.clamp(max=0).exp())


def _silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _sigmoid_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad * x.sigmoid() * (-x).sigmoid()


def _tanh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return _sigmoid_gradient(4 * grad, 2 * x)


def _gelu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    density = (x * x / -2).exp() / math.sqrt(2 * math.pi)
    return grad * ((x / -math.sqrt(2)).erfc() / 2 + x * density)


def _gelu_tanh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    linear, cubic = math.sqrt(8 / math.pi) * x, math.sqrt(8 / math.pi) * 0.044715 * x**3
    logit = linear + cubic
    return grad * (logit.sigmoid() + _sigmoid_gradient(linear + 3 * cubic, logit))


def _add_backward(
    needs: Sequence[bool], grad: Tensor, x_shape: torch.Size, y_shape: torch.Size
) -> tuple[Tensor | None, Tensor | None]:
    # The lengths go first: comparing sizes that do not line up would make a tracer guard on them.
    if len(x_shape) == len(y_shape) and x_shape == y_shape:
        return grad, grad
    return sum_to(grad, x_shape) if needs[0] else None, sum_to(grad, y_shape) if needs[1] else None


RELU, RELU_BACKWARD = define_formula("relu", ["x"], [], functional.relu, _relu_gradient)
ELU, ELU_BACKWARD = define_formula("elu", ["x"], ["alpha"], functional.elu, _elu_gradient)
SILU, SILU_BACKWARD = define_formula("silu", ["x"], [], functional.silu, _silu_gradient)
SIGMOID, SIGMOID_BACKWARD = define_formula("sigmoid", ["x"], [], torch.sigmoid, _sigmoid_gradient)
TANH, TANH_BACKWARD = define_formula("tanh", ["x"], [], torch.tanh, _tanh_gradient)
GELU, GELU_BACKWARD = define_formula("gelu", ["x"], [], functional.gelu, _gelu_gradient)
GELU_TANH, GELU_TANH_BACKWARD = define_formula(
    "gelu_tanh", ["x"], [], partial(functional.gelu, approximate="tanh"), _gelu_tanh_gradient
)
ADD = _FormulaOp(
    "add(Tensor x, Tensor y) -> Tensor",
    fake=_fake("x", "y"),
    reference=torch.add,
    keep=lambda _, x, y: ((), (x.shape, y.shape)),
    backward=_add_backward,
)
