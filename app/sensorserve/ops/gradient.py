"""Attaches a gradient formula to an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# (result, *arguments) -> what the formula needs: tensors and plain values, but no list of tensors.
Keep = Callable[..., tuple[Any, ...]]
# (needs, grad, *kept) -> the gradients of the leading arguments. needs[i] says whether argument i
# wants one; it is meaningful up to the first list of tensors.
Backward = Callable[..., tuple[Any, ...]]


class Gradient:
    """Registers the formula for tracing, and offers `apply` for eager calls.

    `apply` is a plain autograd.Function around the same formula. It spares a small training step
    the registered kernel's bookkeeping, which costs more than the kernels. Only an op's first result
    has a gradient.
    """

    def __init__(
        self, op: Any, backward: Backward, keep: Keep, library: torch.library.Library
    ) -> None:
        kinds = [str(argument.type) for argument in op._schema.arguments]
        lists = self._lists = [i for i, kind in enumerate(kinds) if kind == "List[Tensor]"]

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            kept = keep(output, *inputs)
            ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in kept])
            ctx.others = [None if isinstance(value, Tensor) else value for value in kept]
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[1:])

        def by_argument(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            kept = [other if tensor is None else tensor for tensor, other in pairs]
            grads = backward(ctx.needs_input_grad, grad, *kept)
            return (*grads, *[None] * (len(kinds) - len(grads)))

        def forward(ctx: Any, *flat: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                output = op(*flat[-1])
            setup_context(ctx, flat[-1], output)
            return output

        torch.library.register_autograd(op, by_argument, setup_context=setup_context, lib=library)
        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda *given: (*_flatten(by_argument(*given), lists), None)),
        }
        self._function: Any = type(f"sensorserve_{op._opname}", (torch.autograd.Function,), methods)

    def apply(self, *arguments: Any) -> Any:
        # Autograd sees only tensors passed one by one. The op gets the tuple that follows them.
        return self._function.apply(*_flatten(arguments, self._lists), arguments)


def _flatten(values: tuple[Any, ...], lists: list[int]) -> tuple[Any, ...]:
    for i in reversed(lists):
        values = (*values[:i], *values[i], *values[i + 1 :])
    return values
