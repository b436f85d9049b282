"""Describes a sum of decision trees as tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Indices

MAX_NODES = 2**24  # Thresholds and leaves together. float32 holds every index below it.
MAX_DEPTH = 4096
_CODES = 2**33  # More than any category's code, plus one.


class Forest(NamedTuple):
    """Holds the arguments of `tree_ensemble` that follow x.

    A row goes right at a split if its feature exceeds an odd number of the split's thresholds. So
    the usual split has one, and goes left if x <= threshold. A split on a set of categories has two
    for each range of them. A root or a child is a split's number, or the complement of a leaf's.
    """

    roots: Tensor  # [trees] int32
    features: Tensor  # [splits] int32: columns of x.
    children: Tensor  # [splits, 2] int32: left and right. No split or leaf has two parents.
    missing_right: Tensor  # [splits] bool: where NaN goes.
    threshold_counts: Tensor  # [splits] int32, each at least 1.
    thresholds: Tensor  # Each split's in turn, ascending, in the dtype of x. None is NaN.
    leaves: Tensor  # [leaves, outputs], in the dtype of x.

    def check_shapes(self, x: Tensor) -> None:
        """Raises ValueError unless the tensors' shapes and types fit each other, and x."""
        splits = self.features.shape[:1]
        wanted = {
            "roots": (torch.int32, self.roots.shape[:1]),
            "features": (torch.int32, splits),
            "children": (torch.int32, (*splits, 2)),
            "missing_right": (torch.bool, splits),
            "threshold_counts": (torch.int32, splits),
            "thresholds": (x.dtype, self.thresholds.shape[:1]),
            "leaves": (x.dtype, (*self.leaves.shape[:1], *self.leaves.shape[-1:])),
        }
        if x.dim() < 2 or x.dtype not in (torch.float32, torch.float64):
            raise ValueError("x must be [..., rows, features], in float32 or float64")
        for tensor, (name, (dtype, shape)) in zip(self, wanted.items(), strict=True):
            if (tensor.dtype, tensor.shape) != (dtype, shape) or not tensor.dim():
                raise ValueError(f"a forest's {name} cannot be {tensor.dtype} {[*tensor.shape]}")
        if not (self.roots.numel() and self.leaves.numel()):
            raise ValueError("a forest needs a tree, a leaf and an output")
        if len(self.thresholds) + len(self.features) + len(self.leaves) >= MAX_NODES:
            raise ValueError(
                f"a forest must have under {MAX_NODES:,} splits, thresholds and leaves"
            )

    def check_trees(self, columns: int) -> None:
        """Raises ValueError unless they are trees, over an x of so many columns."""
        roots, features, children, _, counts, thresholds, leaves = self.arrays()
        places = np.concatenate([roots, children.ravel()]).astype(np.int64) + len(leaves)
        nodes = len(leaves) + len(features)
        if len(places) != nodes or not ((places >= 0) & (places < nodes)).all():
            raise ValueError("a forest's roots and children must name each split and leaf once")
        if not np.bincount(places, minlength=nodes).all():
            raise ValueError("a forest has a split or a leaf with two parents")
        if sum(map(len, self.levels())) != len(features):
            raise ValueError("a forest has splits that no root leads to")
        if ((features < 0) | (features >= columns)).any():
            raise ValueError(f"a forest splits on a feature that is not among its {columns:,}")
        if (counts < 1).any() or counts.sum(dtype=np.int64) != len(thresholds):
            raise ValueError("a forest's threshold_counts do not fit its thresholds")
        ascends = thresholds[1:] > thresholds[:-1]
        ascends[counts.cumsum()[:-1] - 1] = True
        if not ascends.all() or np.isnan(thresholds).any():
            raise ValueError("each split's thresholds must ascend, and none may be NaN")

    def levels(self) -> Iterator[Indices]:
        """Yields the splits at each depth, from the roots down."""
        level, _, children, *_ = self.arrays()
        for _ in range(MAX_DEPTH + 1):
            if not len(level := level[level >= 0]):
                return
            yield level
            level = children[level].ravel()
        raise ValueError(f"a tree may be at most {MAX_DEPTH:,} deep")

    def arrays(self) -> list[NDArray[Any]]:
        """Returns its tensors as arrays."""
        return [tensor.detach().cpu().numpy() for tensor in self]


def at_most(limits: Any, dtype: Any, *, strictly: bool = False) -> NDArray[Any]:
    """Returns thresholds t of this dtype, such that its x <= t just if x <= limit, or x < limit."""
    limits = np.asarray(limits, np.float64)
    with np.errstate(over="ignore"):
        nearest = limits.astype(dtype)
        is_too_high = nearest >= limits if strictly else nearest > limits
        below = np.nextafter(nearest, np.array(-np.inf, dtype))
    return np.asarray(np.where(is_too_high, below, nearest))


def category_thresholds(counts: Indices, members: Any, dtype: Any) -> tuple[Indices, NDArray[Any]]:
    """Returns the thresholds of splits that go right just if floor(x) is among their categories.

    `members` has each split's `counts` categories in turn. Each threshold comes with its split.
    """
    keys = np.arange(len(counts)).repeat(counts) * _CODES + members
    owners, edges = np.divmod(np.setxor1d(keys, keys + 1), _CODES)
    empty = np.flatnonzero(counts == 0)
    never = np.full(len(empty), np.inf, dtype)
    return np.r_[owners, empty], np.r_[at_most(edges, dtype, strictly=True), never]
