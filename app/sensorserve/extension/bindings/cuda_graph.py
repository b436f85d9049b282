"""Captures a call as a CUDA graph, whose replay launches its kernels without Python."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def capture(call: Callable[[], Result], stream: Any) -> tuple[Callable[[], None], Result]:
    """Returns a function that replays the call, and the result that each replay overwrites.

    The stream must not be the default one. A backward pass needs the one that its forward used.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call()  # Libraries allocate their workspaces on the first call.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = call()
    return graph.replay, result
