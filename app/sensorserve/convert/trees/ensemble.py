"""Holds an ensemble's trees as arrays over all of their nodes, as Treelite has read them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.ops.trees.forest import MAX_DEPTH, Forest, at_most, category_thresholds

_LEAF, _NUMERICAL, _CATEGORICAL = range(3)  # Treelite's types of node.
_LESS, _AT_MOST = 2, 3  # And its operators.


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """Describes trees whose sums, or means, go through a link function.

    As in a `Forest`, a row goes right at a split if it exceeds an odd number of its thresholds.
    """

    inputs: int
    roots: Indices  # [trees]
    groups: Indices  # [trees]: the trees of a group add to the same outputs.
    children: Indices  # [nodes, 2], with -1 for a leaf's.
    features: Indices  # [nodes]
    missing_right: Mask  # [nodes]
    is_categorical: Mask  # [nodes]
    values: Float64Array  # [nodes, outputs of a group]
    thresholds: NDArray[np.floating]  # In the type in which the library compares readings.
    owners: Indices  # Each threshold's node.
    base_scores: Float64Array  # [groups, outputs of a group]
    is_mean: bool
    link: str  # The name of one of Treelite's postprocessors.
    slope: float  # A factor on the link's argument.

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which it takes its readings."""
        return self.thresholds.dtype

    def flipped(self, nodes: Indices, low: float, high: float) -> "Ensemble":
        """Returns it with the readings above `low`, up to `high`, sent the other way at `nodes`."""
        edges = np.tile(np.array([low, high], self.dtype), len(nodes))
        thresholds, owners = np.r_[self.thresholds, edges], np.r_[self.owners, nodes.repeat(2)]
        order = np.lexsort((thresholds, owners))
        thresholds, owners = thresholds[order], owners[order]
        cancels = (np.diff(owners) == 0) & (thresholds[1:] == thresholds[:-1])
        kept = ~(np.r_[cancels, False] | np.r_[False, cancels])
        return replace(self, thresholds=thresholds[kept], owners=owners[kept])

    def reached_from(self, roots: Indices) -> Indices:
        """Returns the nodes of these trees, in order. Pruning may have left others behind."""
        reached, level = np.zeros(len(self.children), bool), roots
        for _ in range(MAX_DEPTH + 2):
            if not len(level):
                return np.flatnonzero(reached)
            reached[level] = True
            level = np.unique(self.children[level])
            level = level[level >= 0]
        raise ValueError(f"a tree may be at most {MAX_DEPTH:,} deep")

    def forest(self, group: int) -> Forest:
        """Returns a group's trees. The first one's leaves include the base score."""
        roots = self.roots[self.groups == group]
        nodes = self.reached_from(roots)
        is_leaf = self.children[nodes, 0] < 0
        splits, leaves = nodes[~is_leaf], nodes[is_leaf]
        numbers = np.full(len(self.children), -1, np.int32)
        numbers[splits], numbers[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
        values = self.values[leaves].astype(self.dtype)
        base = self.base_scores[group] * (len(roots) if self.is_mean else 1)
        values[np.isin(leaves, self.reached_from(roots[:1]))] += base.astype(self.dtype)
        owners = numbers[self.owners]
        arrays = (
            numbers[roots],
            self.features[splits].astype(np.int32),
            numbers[self.children[splits]],
            self.missing_right[splits],
            np.bincount(owners[owners >= 0], minlength=len(splits)).astype(np.int32),
            self.thresholds[owners >= 0],
            values,
        )
        return Forest(*map(torch.from_numpy, arrays))


def from_treelite(model: Any, dtype: type[np.floating]) -> Ensemble:
    """Returns a Treelite model's trees, for a library that compares readings in this type."""
    if not model.num_tree:
        raise ValueError("it has no trees")
    header, nodes = model.get_header_accessor().get_field, _Nodes(model)
    kinds, operators = nodes.field("node_type"), nodes.field("cmp")
    numerical, is_categorical = np.flatnonzero(kinds == _NUMERICAL), kinds == _CATEGORICAL
    if not np.isin(operators[numerical], (_LESS, _AT_MOST)).all():
        raise ValueError("it has a split that tests neither < nor <=")
    limits, is_strict = nodes.field("threshold")[numerical], operators[numerical] == _LESS
    thresholds = np.where(is_strict, at_most(limits, dtype, strictly=True), at_most(limits, dtype))
    set_owners, set_thresholds = _category_thresholds(nodes, is_categorical, dtype)
    order = np.argsort(owners := np.r_[numerical, set_owners], kind="stable")
    children = np.column_stack([nodes.field("cleft"), nodes.field("cright")])
    children = np.where((kinds == _LEAF)[:, None], -1, children + nodes.firsts[:, None])
    swapped = is_categorical & (nodes.field("category_list_right_child") == 0)
    children[swapped] = children[swapped, ::-1]
    features = nodes.field("split_index").astype(np.int64)
    if not np.isin(features[kinds != _LEAF], range(model.num_feature)).all():
        raise ValueError(f"it splits on an input that is not among its {model.num_feature:,}")
    values, groups = _values_and_groups(nodes, header, kinds == _LEAF)
    link = header("postprocessor")
    is_ratio = link == "exponential_standard_ratio"
    return Ensemble(
        inputs=model.num_feature,
        roots=nodes.roots,
        groups=groups,
        children=children,
        features=features,
        missing_right=(nodes.field("default_left") == 0) ^ swapped,
        is_categorical=is_categorical,
        values=values,
        thresholds=np.r_[thresholds, set_thresholds][order],
        owners=owners[order],
        base_scores=np.array(header("base_scores")).reshape(-1, values.shape[1]),
        is_mean=bool(header("average_tree_output")[0]),
        link=link,
        slope=1 / float(header("ratio_c")[0]) if is_ratio else float(header("sigmoid_alpha")[0]),
    )


class _Nodes:
    """Joins the fields of a Treelite model's trees."""

    def __init__(self, model: Any) -> None:
        self._trees = [model.get_tree_accessor(i) for i in range(model.num_tree)]
        self._sizes = np.array([len(tree.get_field("cleft")) for tree in self._trees])
        self.roots = self._sizes.cumsum() - self._sizes
        self.firsts = self.roots.repeat(self._sizes)  # For each node, its tree's root.

    def field(self, name: str) -> NDArray[Any]:
        return np.concatenate([tree.get_field(name) for tree in self._trees])

    def lists(self, name: str, nodes: Indices) -> tuple[Indices, NDArray[Any]]:
        """Returns the length of each node's list, and the lists one after another."""
        lists = [tree.get_field(name) for tree in self._trees]
        offsets = np.cumsum([0, *map(len, lists[:-1])]).repeat(self._sizes)[nodes]
        begin, end = (self.field(f"{name}_{e}")[nodes].astype(np.int64) for e in ("begin", "end"))
        counts = end - begin
        places = np.arange(counts.sum()) + (offsets + end - counts.cumsum()).repeat(counts)
        return counts, np.concatenate(lists)[places]


def _category_thresholds(nodes: _Nodes, wanted: Mask, dtype: Any) -> tuple[Indices, NDArray[Any]]:
    """Returns the owners and the thresholds with which each split's categories go right."""
    if not len(splits := np.flatnonzero(wanted)):
        return splits, np.empty(0, dtype)
    owners, thresholds = category_thresholds(*nodes.lists("category_list", splits), dtype)
    return splits[owners], thresholds


def _values_and_groups(nodes: _Nodes, header: Any, is_leaf: Mask) -> tuple[Float64Array, Indices]:
    width, classes = int(header("leaf_vector_shape").prod()), int(header("num_class").max())
    groups = header("target_id").clip(0) * classes + header("class_id").clip(0)
    values = nodes.field("leaf_value").astype(float)[:, None].repeat(width, 1)
    counts, vectors = nodes.lists("leaf_vector", leaves := np.flatnonzero(is_leaf))
    values[leaves[counts > 0]] = vectors.reshape(-1, width)
    return values, groups.astype(np.int64) // width
