"""Attaches a gradient formula to an op, and detects forward-mode tangents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sensorserve.torch_internals import bare_apply, schema_of

# (result, *arguments) -> what to save for the backward pass, as (tensors, other values).
# By default that is the arguments, whose tensors must then come first.
Keep = Callable[..., tuple[Sequence[Tensor | None], Sequence[Any]]]
# (needs, grad, *tensors, *values) -> the gradients of the leading arguments. needs[i] says
# whether argument i wants one; it is meaningful up to the first list of tensors.
Backward = Callable[..., tuple[Any, ...]]


class Gradient:
    """Wraps an op's gradient formula in an autograd.Function. Only the first result gets one."""

    def __init__(self, op: Any, backward: Backward, keep: Keep | None) -> None:
        types = [str(argument.type) for argument in schema_of(op).arguments]
        lists = tensor_lists(op)
        count = sum("Tensor" in name for name in types)

        def flat_forward(ctx: Any, *flat: Any) -> Any:
            kernel, arguments = flat[-1]
            output = kernel(*arguments)
            saved = keep(output, *arguments) if keep else (arguments[:count], arguments[count:])
            tensors, ctx.values = saved
            ctx.save_for_backward(*tensors)
            if type(output) is tuple:
                ctx.mark_non_differentiable(*output[1:])
            return output

        def flat_backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
            grads = backward(ctx.needs_input_grad, grad, *ctx.saved_tensors, *ctx.values)
            return (*flatten(grads + (None,) * (len(types) - len(grads)), lists), None)

        body = {"forward": staticmethod(flat_forward), "backward": staticmethod(flat_backward)}
        # functorch needs the wrapper that bare_apply skips, so there Op runs the reference.
        name = f"sensorserve_{op.overloadpacket.__name__}"
        self._apply_function = bare_apply(type(name, (torch.autograd.Function,), body))
        self._lists = lists

    def apply(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Returns kernel(*arguments), with the formula attached."""
        # Autograd does not look inside lists, so they are flattened. The real call goes last.
        return self._apply_function(*flatten(arguments, self._lists), (kernel, arguments))


def tensor_lists(op: Any) -> list[int]:
    """Returns the positions of the op's arguments that are lists of tensors."""
    return [i for i, arg in enumerate(schema_of(op).arguments) if str(arg.type) == "List[Tensor]"]


def flatten(values: tuple[Any, ...], lists: list[int]) -> tuple[Any, ...]:
    """Returns `values` with the lists at these positions spliced in."""
    for i in reversed(lists):
        values = (*values[:i], *values[i], *values[i + 1 :])
    return values


def has_tangent(values: Sequence[Any]) -> bool:
    """Returns whether any tensor among `values` carries a forward-mode tangent.

    A compiled graph opens its dual level without telling `forward_ad`, and `unpack_dual` would add
    nodes to a trace. So this asks autograd, which calls a function's `jvp` only for a tangent.
    """
    jvp_calls: list[bool] = []
    _apply_probe(jvp_calls, *values)
    return bool(jvp_calls)


class _TangentProbe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, jvp_calls: list[bool], *_: Any) -> None:
        ctx.jvp_calls = jvp_calls
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> None:
        ctx.jvp_calls.append(True)


_apply_probe = bare_apply(_TangentProbe)
