"""The snake activation, x + sin(x)², which suits periodic signals."""

import torch
from torch import Tensor

from sensorserve.ops import load_extension, register

myops = load_extension("myops", ["snake.cpp", "snake.cu"])
snake = myops.snake


def plain_snake(x: Tensor) -> Tensor:
    return x + x.sin() ** 2


# A fake tells a tracer the result's shape, without computing it.
torch.library.register_fake("myops::snake", lambda x: x.new_empty(x.shape))
torch.library.register_fake("myops::snake_slope", lambda x: x.new_empty(x.shape))
# The gradient is the upstream gradient times the slope.
torch.library.register_autograd(
    "myops::snake",
    lambda ctx, grad: grad * myops.snake_slope(*ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

register(
    "snake",
    snake,
    reference=plain_snake,
    samples=lambda make: [(make(7, 83),), (make(0, 3),), (make(301, 257, scale=3).t(),)],
)
