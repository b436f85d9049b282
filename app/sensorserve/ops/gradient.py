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
    """Registers the formula for tracing, and offers `apply` for eager calls.

    `apply` is a plain autograd.Function around the same formula. It spares a small training step
    the registered kernel's bookkeeping, which costs more than the kernels. Only an op's first
    result has a gradient.
    """

    def __init__(
        self,
        op: Any,
        untracked: Callable[..., Any],
        backward: Backward,
        keep: Keep | None,
        library: torch.library.Library,
    ) -> None:
        kinds = [str(argument.type) for argument in op._schema.arguments]
        lists = self._lists = [i for i, kind in enumerate(kinds) if kind == "List[Tensor]"]
        count = sum("Tensor" in kind for kind in kinds)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            kept = keep(output, *inputs) if keep else (inputs[:count], inputs[count:])
            tensors, ctx.values = kept
            ctx.save_for_backward(*tensors)
            if type(output) is tuple:
                ctx.mark_non_differentiable(*output[1:])

        def by_argument(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
            grads = backward(ctx.needs_input_grad, grad, *ctx.saved_tensors, *ctx.values)
            return grads + (None,) * (len(kinds) - len(grads))

        def flat_forward(ctx: Any, *flat: Any) -> Any:
            output = untracked(*flat[-1])
            setup_context(ctx, flat[-1], output)
            return output

        def flat_backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            return (*_flatten(by_argument(ctx, *grads), lists), None)

        torch.library.register_autograd(op, by_argument, setup_context=setup_context, lib=library)
        methods = {"forward": staticmethod(flat_forward), "backward": staticmethod(flat_backward)}
        function: Any = type(f"sensorserve_{op._opname}", (torch.autograd.Function,), methods)
        # Function.apply only adds support for functorch, which Op sends elsewhere.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply(self, *arguments: Any) -> Any:
        # Autograd sees only tensors passed one by one. The op gets the tuple that follows them.
        return self._apply(*_flatten(arguments, self._lists), arguments)


def _flatten(values: tuple[Any, ...], lists: list[int]) -> tuple[Any, ...]:
    for i in reversed(lists):
        values = (*values[:i], *values[i], *values[i + 1 :])
    return values
