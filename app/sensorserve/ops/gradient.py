"""Attaches a gradient formula to an op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# (result, *arguments) -> what the formula needs, as (tensors, other values). By default
# that is the arguments, whose tensors must then come first.
Keep = Callable[..., tuple[Sequence[Tensor | None], Sequence[Any]]]
# (needs, grad, *tensors, *values) -> the gradients of the leading arguments. needs[i] says
# whether argument i wants one; it is meaningful up to the first list of tensors.
Backward = Callable[..., tuple[Any, ...]]


class Gradient:
    """An autograd.Function around an op's formula. Only the op's first result has a gradient."""

    def __init__(self, op: Any, backward: Backward, keep: Keep | None) -> None:
        kinds = [str(argument.type) for argument in op._schema.arguments]
        lists = tensor_lists(op)
        count = sum("Tensor" in kind for kind in kinds)

        def flat_forward(ctx: Any, *flat: Any) -> Any:
            kernel, arguments = flat[-1]
            output = kernel(*arguments)
            kept = keep(output, *arguments) if keep else (arguments[:count], arguments[count:])
            tensors, ctx.values = kept
            ctx.save_for_backward(*tensors)
            if type(output) is tuple:
                ctx.mark_non_differentiable(*output[1:])
            return output

        def flat_backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
            grads = backward(ctx.needs_input_grad, grad, *ctx.saved_tensors, *ctx.values)
            return (*flatten(grads + (None,) * (len(kinds) - len(grads)), lists), None)

        methods = {"forward": staticmethod(flat_forward), "backward": staticmethod(flat_backward)}
        function: Any = type(f"sensorserve_{op._opname}", (torch.autograd.Function,), methods)
        # Function.apply only adds support for functorch, which Op sends elsewhere.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self._lists = lists

    def apply(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Returns kernel(*arguments), with the formula attached."""
        # Autograd sees only tensors passed one by one. The call itself follows them.
        return self._apply(*flatten(arguments, self._lists), (kernel, arguments))


def tensor_lists(op: Any) -> list[int]:
    """Returns the positions of the op's arguments that are lists of tensors."""
    return [i for i, each in enumerate(op._schema.arguments) if str(each.type) == "List[Tensor]"]


def flatten(values: tuple[Any, ...], lists: list[int]) -> tuple[Any, ...]:
    """Returns `values` with the lists at these positions spliced in."""
    for i in reversed(lists):
        values = (*values[:i], *values[i], *values[i + 1 :])
    return values
