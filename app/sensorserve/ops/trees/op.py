"""Defines `sensorserve.tree_ensemble`, which a model's graph may call.

Compiling makes each call a step of a plan, which runs on our kernels. The op itself is their
reference, in plain PyTorch.
"""

import torch
from torch import Tensor

from sensorserve.ops.trees.forest import Forest

NAME = "sensorserve.tree_ensemble"


def reference(x: Tensor, *tensors: Tensor) -> Tensor:
    """Returns [..., outputs]: the sum of the leaves that each row of x reaches in a Forest."""
    forest = Forest(*tensors)
    forest.check_shapes(x)
    forest.check_trees(x.shape[-1])
    roots, features, children, missing_right, counts, thresholds, leaves = forest
    rows, firsts = x.reshape(-1, x.shape[-1]), counts.cumsum(0) - counts
    node = roots.long().expand(len(rows), -1)
    while (is_split := node >= 0).any():
        split = node.clamp(min=0)
        value, first, count = rows.gather(1, features[split].long()), firsts[split], counts[split]
        right = value > thresholds[first]
        for i in range(1, int(count.max())):
            right ^= (i < count) & (value > thresholds[first + i * (i < count)])
        right = torch.where(value.isnan(), missing_right[split], right)
        node = torch.where(is_split, children[split, right.long()], node)
    return leaves[~node].sum(1).reshape(*x.shape[:-1], leaves.shape[1])


def _fake(x: Tensor, *tensors: Tensor) -> Tensor:
    (forest := Forest(*tensors)).check_shapes(x)
    return x.new_empty((*x.shape[:-1], forest.leaves.shape[1]))


_library = torch.library.Library("sensorserve", "FRAGMENT")
_library.define(f"tree_ensemble(Tensor x, Tensor {', Tensor '.join(Forest._fields)}) -> Tensor")
TREE_ENSEMBLE = torch.ops.sensorserve.tree_ensemble.default
_library.impl(TREE_ENSEMBLE, reference, "CompositeExplicitAutograd")
torch.library.register_fake(TREE_ENSEMBLE, _fake, lib=_library)
