"""Holds the rule for each op that a plan can compute.

A rule takes a Context and then the call's arguments. A tensor that is computed comes as the ids of
one row, with that tensor's dimensions, and a constant as it is. The rule returns the ids of the
result, or raises NoStepError.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch

from sensorserve.compiler.graph import Node
from sensorserve.ops.plan.expressions import Builder, Ids

MAX_VALUES = 1 << 21  # In one row of a tensor.

_Rule = Callable[..., Any]
RULES: dict[str, _Rule] = {}
# The ops whose rules round as PyTorch does when a Context is `exact`, and those that would run on
# our own kernels outside a plan too.
EXACT: set[str] = set()


class NoStepError(Exception):
    """A plan cannot compute this call."""


@dataclass(frozen=True)
class Context:
    """Tells a rule about its call. With `exact`, the result's last bit matters."""

    plan: Builder
    call: Node
    exact: bool

    @property
    def name(self) -> str:
        """The op's name, without its namespace and overload."""
        return self.call.name.removeprefix("aten.")

    @property
    def limits(self) -> torch.finfo:
        """Those of the call's type. It rejects a call whose type is not the plan's own."""
        if self.call.dtype is None or self.call.dtype not in (torch.float32, torch.float64):
            raise NoStepError
        return torch.finfo(self.call.dtype)

    def stored(self, value: Any) -> Any:
        """Returns a value to fill the result with, as the call's type holds it."""
        if self.call.dtype is not None and self.call.dtype.is_floating_point:
            return value
        require_constants(value)
        return torch.as_tensor(value).to(self.call.dtype)


def rule(names: str, *, exact: bool = False) -> Callable[[_Rule], _Rule]:
    """Registers a rule for these ops. A name with no namespace is ATen's."""

    def add(function: _Rule) -> _Rule:
        for name in (name if "." in name else f"aten.{name}" for name in names.split()):
            RULES[name] = function
            EXACT.update([name] if exact else [])
        return function

    return add


def require(condition: object) -> None:
    """Rejects the call unless the condition holds."""
    if not condition:
        raise NoStepError


def is_computed(value: object) -> TypeGuard[Ids]:
    """Returns whether an argument depends on the input."""
    return isinstance(value, np.ndarray) and value.dtype == np.int64


def require_constants(*values: object) -> None:
    """Rejects the call if any of these arguments depends on the input."""
    require(not any(map(is_computed, values)))
