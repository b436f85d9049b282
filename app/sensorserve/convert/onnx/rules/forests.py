"""Turns the nodes of an ONNX tree ensemble into calls of `tree_ensemble`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.common.arrays import Indices, Mask
from sensorserve.convert.onnx.rules.table import Context
from sensorserve.convert.onnx.rules.values import (
    call,
    check_size,
    concatenate,
    past_layer,
    require,
    take,
)
from sensorserve.ops.trees.forest import MAX_DEPTH, MAX_NODES, Forest, at_most
from sensorserve.ops.trees.op import TREE_ENSEMBLE

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)  # A split's modes, as TreeEnsemble numbers them.


@dataclass(frozen=True)
class Trees:
    """Holds an ensemble's nodes. A root or a child is a split's number, or a leaf's complement."""

    roots: Indices
    features: Indices
    modes: Indices
    values: NDArray[Any]
    children: Indices  # [splits, 2]: where the test is true, and where it is false.
    missing_is_true: Mask
    members: dict[int, NDArray[Any]]  # The set of each MEMBER split.
    leaf_count: int
    # Each weight, with the leaf that adds it and the output that it is added to.
    weights: NDArray[Any]
    weight_leaves: Indices
    weight_outputs: Indices


def summed(c: Context, x: Any, trees: Trees, outputs: int) -> Any:
    """Returns [rows, outputs]: the sum of the weights in the leaves that each row reaches."""
    targets = trees.weight_outputs
    require(((targets >= 0) & (targets < outputs)).all(), "a weight for an output that it lacks")
    _mark_thresholds(c, x, trees)
    check_size([outputs])
    groups = _by_output(trees) or {None: trees.roots}
    parts = []
    for output, roots in groups.items():
        width = outputs if output is None else 1
        check_size([trees.leaf_count, width])
        weights = np.zeros((trees.leaf_count, width), trees.weights.dtype)
        np.add.at(weights, (trees.weight_leaves, targets * (output is None)), trees.weights)
        forest = _forest(trees, roots, weights, x.dtype)
        forest.check_trees(x.shape[-1])
        parts.append(past_layer(call(TREE_ENSEMBLE, x, *forest)))
    if None in groups:
        return parts[0]
    places = np.full(outputs, len(parts))  # An output that no tree adds to is 0.
    places[[*groups]] = np.arange(len(parts))
    zeros = torch.zeros(*x.shape[:-1], int(outputs > len(parts)), dtype=x.dtype)
    return take(concatenate([*parts, zeros], -1), -1, places)


def _mark_thresholds(c: Context, x: Any, trees: Trees) -> None:
    def thresholds(feature: int) -> NDArray[Any]:
        splits = np.flatnonzero(trees.features == feature)
        sets = [trees.members[split] for split in splits[trees.modes[splits] == MEMBER]]
        return np.concatenate([trees.values[splits], *sets])

    c.mark(x, "thresholds", thresholds)
    c.mark(x, "gaps")


def _walk(trees: Trees, roots: Indices) -> tuple[Indices, Indices]:
    """Returns each node that the roots lead to, level by level, and the number of its tree.

    A node with several parents is listed for each. The n-th split's children are the n-th pair
    after the roots.
    """
    levels, owners, count = [roots], [np.arange(len(roots))], 0
    while (is_split := levels[-1] >= 0).any():
        count += 2 * int(is_split.sum())
        require(count < MAX_NODES, f"{MAX_NODES:,} nodes or more")
        require(len(levels) <= MAX_DEPTH, f"a loop, or a tree over {MAX_DEPTH:,} deep")
        levels.append(trees.children[levels[-1][is_split]].ravel())
        owners.append(owners[-1][is_split].repeat(2))
    return np.concatenate(levels), np.concatenate(owners)


def _by_output(trees: Trees) -> dict[Any, Indices]:
    """Returns the roots of the trees that add to each output, unless some tree adds to several."""
    of_leaf, of_tree = np.full(trees.leaf_count, -1), np.zeros(len(trees.roots), np.int64)
    of_leaf[trees.weight_leaves] = trees.weight_outputs
    nodes, owners = _walk(trees, trees.roots)
    outputs, owners = of_leaf[~nodes[nodes < 0]], owners[nodes < 0]
    outputs, owners = outputs[outputs >= 0], owners[outputs >= 0]
    of_tree[owners] = outputs
    if (of_leaf[trees.weight_leaves] != trees.weight_outputs).any():
        return {}
    if (of_tree[owners] != outputs).any():
        return {}
    return {output: trees.roots[of_tree == output] for output in np.unique(of_tree).tolist()}


def _forest(trees: Trees, roots: Indices, weights: NDArray[Any], dtype: torch.dtype) -> Forest:
    nodes, _ = _walk(trees, roots)
    is_split = nodes >= 0
    numbers = np.where(is_split, is_split.cumsum() - 1, ~((~is_split).cumsum() - 1))
    splits, children = nodes[is_split], numbers[len(roots) :].reshape(-1, 2)
    modes = trees.modes[splits]
    true_is_right = np.isin(modes, (GTE, GT, EQ, MEMBER))
    nan_is_true = trees.missing_is_true[splits] | (modes == NEQ)
    counts, thresholds = _thresholds(trees, splits, torch.empty(0, dtype=dtype).numpy().dtype)
    children = np.where(true_is_right[:, None], children[:, ::-1], children)
    whole = numbers[: len(roots)], trees.features[splits].clip(-1, 2**31 - 1), children, counts
    *first, counts32 = (torch.tensor(array, dtype=torch.int32) for array in whole)
    return Forest(
        first[0],
        first[1],
        first[2],
        torch.tensor(nan_is_true == true_is_right),
        counts32,
        torch.tensor(thresholds),
        torch.tensor(weights[~nodes[~is_split]], dtype=dtype),
    )


def _thresholds(trees: Trees, splits: Indices, dtype: Any) -> tuple[Indices, NDArray[Any]]:
    """Returns how many thresholds each split has, and all of them. Equality needs one each side."""
    modes, values = trees.modes[splits], trees.values[splits]
    sets = {}
    for place in np.flatnonzero(modes == MEMBER):
        members = np.unique(trees.members[splits[place]]).astype(dtype)
        sets[place] = np.setxor1d(at_most(members, dtype, strictly=True), members)
    is_equality = (modes == EQ) | (modes == NEQ)
    counts = 1 + is_equality.astype(np.int64)
    counts[[*sets]] = [len(edges) for edges in sets.values()]
    starts, thresholds = counts.cumsum() - counts, np.empty(counts.sum(), dtype)
    below, upto = at_most(values, dtype, strictly=True), at_most(values, dtype)
    thresholds[starts] = np.where((modes == LEQ) | (modes == GT), upto, below)
    thresholds[starts[is_equality] + 1] = upto[is_equality]
    for place, edges in sets.items():
        thresholds[starts[place] :][: len(edges)] = edges
    return counts, thresholds
