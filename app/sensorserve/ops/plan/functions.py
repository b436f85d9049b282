"""Lists the elementwise functions and recurrent cells of a plan, each in plain PyTorch."""

from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor

from sensorserve.ops.activations import ACTIVATIONS


def _whole(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 2.0**63, x.trunc() + 0.0, -(2.0**63))


def _as_number(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: compare(a, b).to(a.dtype)


# In the order of Functions in csrc/math/functions.h.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{activation.name: activation.function for activation in ACTIVATIONS},
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "log": torch.log,
    "exp": torch.exp,
    "log1p": torch.log1p,
    "round": torch.round,
    "floor": torch.floor,
    "whole": _whole,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "eq": _as_number(torch.eq),
    "ne": _as_number(torch.ne),
    "lt": _as_number(torch.lt),
    "le": _as_number(torch.le),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}
FUNCTION_NAMES = tuple(FUNCTIONS)


class Cell(IntEnum):
    """Names a recurrent layer's time step, in the order of Cells in csrc/math/cells.h."""

    RNN_TANH = 0
    RNN_RELU = 1
    GRU = 2
    LSTM = 3


def next_state(cell: int, from_x: Tensor, from_h: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Returns h and what the cell keeps, which is c in an LSTM and otherwise h too."""
    if cell == Cell.LSTM:
        entry, forget, fresh, output = (from_x + from_h).chunk(4, -1)
        kept = forget.sigmoid() * kept + entry.sigmoid() * fresh.tanh()
        return output.sigmoid() * kept.tanh(), kept
    if cell == Cell.GRU:
        (x_reset, x_update, x_fresh), (reset, update, fresh) = (
            from_x.chunk(3, -1),
            from_h.chunk(3, -1),
        )
        fresh = (x_fresh + (x_reset + reset).sigmoid() * fresh).tanh()
        h = fresh + (x_update + update).sigmoid() * (kept - fresh)
    else:
        h = (from_x + from_h).tanh() if cell == Cell.RNN_TANH else (from_x + from_h).relu()
    return h, h
