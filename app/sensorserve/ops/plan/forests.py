"""Packs a forest into the tables of a plan's `trees` step. csrc/math/trees.h has their layout."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.ops.plan.expressions import Builder, Ids
from sensorserve.ops.trees.forest import Forest

_RANKED = 255  # Thresholds in one ranking, so that a rank is a byte.
_MAX_RANKINGS, _MAX_SWEPT_LEAVES = 1 << 16, 256
# In cycles: one step of a walk; a sweep's test, and what it adds for each block of rows; a rank.
_STEP, _TEST, _TEST_OF_BLOCK, _RANK = 5, 2, 1.3, 14
_BLOCK_ROWS, _TILE_ROWS = 32, 96


class _Splits(NamedTuple):
    """A forest's splits, parents first. NaN exceeds no threshold, and so goes left."""

    columns: Indices
    counts: Indices
    thresholds: Float64Array
    children: Indices  # [splits, 2]. The leaves are numbered from left to right, after the splits.
    leaves: Indices  # [splits, 2]: the first leaf under each child.
    trees: Indices


def add_forest(plan: Builder, x: Ids, forest: Forest) -> Ids:
    """Adds `tree_ensemble` of x, which is [..., features], and returns its ids."""
    forest.check_trees(x.shape[-1])
    roots, features, children, missing_right, counts, thresholds, leaves = forest.arrays()
    if missing_right.any():
        x, features, counts, thresholds = _with_nan_highest(plan, x, forest)
    first_leaf, leaf_counts, depths = _leaf_order(forest)
    order = np.lexsort((depths[: len(features)], first_leaf[: len(features)]))
    # Like `first_leaf`, this is indexed by a split's number or a leaf's complement.
    numbers = len(features) + first_leaf
    numbers[order] = np.arange(len(order))
    tree_starts, ends = first_leaf[roots], counts.cumsum()[order]
    splits = _Splits(
        features[order].astype(np.int64),
        counts := counts[order].astype(np.int64),
        thresholds[np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)].astype(
            float
        ),
        numbers[children[order]],
        first_leaf[children[order]],
        tree_starts.searchsorted(first_leaf[order], "right") - 1,
    )
    nodes, more = _nodes(splits)
    starts = numbers[roots] + more * (roots < 0)
    trees = np.column_stack([starts, tree_starts, np.zeros(len(roots))])
    values = np.empty(leaves.shape)
    values[first_leaf[~np.arange(len(leaves))]] = leaves
    halvings = int(counts.max(initial=1)).bit_length()
    tables, least_rows = [trees, nodes, values], 0
    if len(features) and leaf_counts[roots].max() <= _MAX_SWEPT_LEAVES:
        rankings, tests, test_trees = _sweep_tables(splits, tree_starts)
        steps = len(roots) * depths[len(features) :].mean() * np.log2(counts + 1).mean()
        if least_rows := _least_swept_rows(steps, len(rankings), len(tests)):
            trees[:, 2] = np.bincount(test_trees, minlength=len(roots))
            tables += [rankings, tests]
    return plan.trees(x, tables, leaves.shape[1], max(1, int(depths.max()) * halvings), least_rows)


def _with_nan_highest(
    plan: Builder, x: Ids, forest: Forest
) -> tuple[Ids, Indices, Indices, NDArray[Any]]:
    """Returns x, features, counts and thresholds with which NaN needs no rule of its own.

    The splits that send NaN right read a copy of x in which it is infinite, and nothing else is.
    """
    _, features, _, missing_right, counts, thresholds, _ = forest.arrays()
    largest, x = float(np.finfo(thresholds.dtype).max), plan.dense(x)
    copy = plan.map("where", plan.map("eq", x, x), plan.encode(x, high=largest), math.inf)
    on_copy = np.repeat(missing_right, counts)
    thresholds = np.where(on_copy, np.minimum(thresholds, largest), thresholds)
    is_even = missing_right & (counts % 2 == 0)  # These get one more, which only NaN exceeds.
    thresholds = np.insert(thresholds, counts.cumsum()[is_even], largest)
    columns = features + missing_right * x.shape[-1]
    return np.concatenate([x, copy], -1), columns, counts + is_even, thresholds


def _leaf_order(forest: Forest) -> tuple[Indices, Indices, Indices]:
    """Returns each node's first leaf, its number of leaves, and its depth.

    The leaves are counted from left to right. The splits come first, so that a leaf's complement
    is its index from the end.
    """
    roots, _, children, *_, leaves = forest.arrays()
    levels, count = [*forest.levels()], len(children) + len(leaves)
    first, sizes, depths = np.zeros(count, int), np.ones(count, int), np.zeros(count, int)
    for level in reversed(levels):
        sizes[level] = sizes[children[level]].sum(axis=1)
    first[roots] = sizes[roots].cumsum() - sizes[roots]
    for depth, level in enumerate(levels, 1):
        left, right = children[level].T
        first[left], first[right] = first[level], first[level] + sizes[left]
        depths[left] = depths[right] = depth
    return first, sizes, depths


def _nodes(splits: _Splits) -> tuple[Float64Array, int]:
    """Returns the table for a walk, and how many more nodes than splits it has.

    A split with several thresholds becomes a search among them, whose nodes go at the end.
    """
    count, ends = len(splits.counts), splits.counts.cumsum()
    more = len(splits.thresholds) - count
    children = splits.children + more * (splits.children >= count)
    nodes = np.zeros((max(1, count + more), 4))
    if not count:  # The table cannot be empty, so it gets a node that no tree has.
        return nodes, 1
    # Each search is for the number of thresholds exceeded, which is from `low` to `high`.
    owners = at = np.arange(count)
    low, high, used = np.zeros(count, int), splits.counts, count
    while len(at):
        middle = (low + high) // 2
        thresholds = splits.thresholds[(ends - splits.counts)[owners] + middle]
        lows, highs = np.column_stack([low, middle + 1]), np.column_stack([middle, high])
        targets, is_open = children[owners[:, None], lows % 2], lows < highs
        targets[is_open] = used + np.arange(is_open.sum())
        nodes[at] = np.column_stack([splits.columns[owners], thresholds, targets])
        owners, at = np.repeat(owners, 2)[is_open.ravel()], targets[is_open]
        low, high, used = lows[is_open], highs[is_open], used + len(at)
    return nodes, more


def _sweep_tables(
    splits: _Splits, tree_starts: Indices
) -> tuple[Float64Array, Float64Array, Indices]:
    """Returns the rankings, the tests and each test's tree. There are none if it cannot be swept.

    A test is for one range in which a row goes right: above a threshold, and not above the next.
    """
    owners = np.repeat(np.arange(len(splits.counts)), splits.counts)
    pairs = np.column_stack([splits.columns[owners], splits.thresholds + 0.0])
    distinct, which = np.unique(pairs, axis=0, return_inverse=True)
    places = (np.arange(len(distinct)) - distinct[:, 0].searchsorted(distinct[:, 0])) % _RANKED
    numbers, which = (places == 0).cumsum() - 1, which.ravel()
    in_split = np.arange(len(owners)) - (splits.counts.cumsum() - splits.counts)[owners]
    lower = np.flatnonzero(in_split % 2 == 0)
    is_closed = in_split[lower] + 1 < splits.counts[owners[lower]]
    low, high, owners = which[lower], which[lower + is_closed], owners[lower]
    if numbers[-1] >= _MAX_RANKINGS or (numbers[low] != numbers[high]).any():
        return np.empty((0, 0)), np.empty((0, 0)), np.empty(0, int)
    rankings = np.full((numbers[-1] + 1, 2 + _RANKED), np.inf)
    rankings[numbers, 0], rankings[numbers, 2 + places] = distinct.T
    rankings[:, 1] = 2 ** np.log2(np.bincount(numbers)).astype(int)
    shift = (127 - places[low]) % 256
    bound = (np.where(is_closed, places[high], _RANKED) - places[low] + 128) % 256
    trees = splits.trees[owners]
    start, end = (splits.leaves[owners] - tree_starts[trees, None]).T
    tests = np.column_stack([numbers[low] | shift << 16, bound | start << 8 | end << 16])
    return rankings, tests.astype(float), trees


def _least_swept_rows(steps: float, rankings: int, tests: int) -> int:
    """Returns the rows from which a sweep is faster than walks of so many steps, or 0 if none."""
    rows = np.arange(1, _TILE_ROWS + 1)
    swept = tests * (_TEST + _TEST_OF_BLOCK * np.ceil(rows / _BLOCK_ROWS)) + rows * rankings * _RANK
    wins = swept < rows * steps * _STEP
    return int(rows[wins][0]) if tests and wins[-1] else 0
