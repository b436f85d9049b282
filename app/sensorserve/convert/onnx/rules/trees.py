"""Rules for the tree ensembles of `ai.onnx.ml`."""

from typing import Any, Literal

import numpy as np
import torch

from sensorserve.convert.onnx.rules.forests import MEMBER, Trees, summed
from sensorserve.convert.onnx.rules.predictors import (
    PostTransform,
    best_class,
    class_labels,
    transformed,
)
from sensorserve.convert.onnx.rules.preprocessing import as_floats, labelled
from sensorserve.convert.onnx.rules.table import ML, Context, rule
from sensorserve.convert.onnx.rules.values import (
    Value,
    aten,
    call,
    cast,
    concatenate,
    of_rank,
    require,
    reshape,
)

_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")] + ["LEAF"]


@rule("TreeEnsemble", ML)
def _ensemble(
    c: Context,
    x: Value,
    *,
    tree_roots: Any,
    nodes_featureids: Any,
    nodes_modes: Any,
    nodes_splits: Any,
    nodes_truenodeids: Any,
    nodes_trueleafs: Any,
    nodes_falsenodeids: Any,
    nodes_falseleafs: Any,
    leaf_targetids: Any,
    leaf_weights: Any,
    n_targets: int,
    nodes_missing_value_tracks_true: Any = 0,
    nodes_hitrates: Any = None,
    membership_values: Any = (),
    aggregate_function: Literal[0, 1] = 1,
    post_transform: Literal[0, 1, 2] = 0,
) -> Any:
    modes, members = nodes_modes.numpy(), np.asarray(membership_values, float)
    require((modes <= MEMBER).all(), f"`nodes_modes` above {MEMBER}")
    sets = [part[~np.isnan(part)] for part in np.split(members, np.flatnonzero(np.isnan(members)))]
    sides = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    trees = Trees(
        roots=tree_roots,
        features=nodes_featureids,
        modes=modes,
        values=nodes_splits.numpy(),
        children=np.stack([np.where(is_leaf, ~ids, ids) for ids, is_leaf in sides], 1),
        missing_is_true=np.broadcast_to(nodes_missing_value_tracks_true, modes.shape) != 0,
        members=dict(zip(np.flatnonzero(modes == MEMBER).tolist(), sets, strict=False)),
        leaf_count=len(leaf_weights),
        weights=leaf_weights.numpy(),
        weight_leaves=np.arange(len(leaf_weights)),
        weight_outputs=leaf_targetids,
    )
    y = summed(c, x, trees, n_targets)
    y = y if aggregate_function else call(aten.div.Tensor, y, len(tree_roots))
    return transformed(y, ("NONE", "SOFTMAX", "LOGISTIC")[post_transform])


@rule("TreeEnsembleRegressor TreeEnsembleClassifier", ML)
def _listed_nodes(
    c: Context,
    x: Any,
    *,
    nodes_treeids: Any,
    nodes_nodeids: Any,
    nodes_featureids: Any,
    nodes_modes: Any,
    nodes_truenodeids: Any,
    nodes_falsenodeids: Any,
    nodes_values: Any = None,
    nodes_values_as_tensor: Any = None,
    nodes_missing_value_tracks_true: Any = 0,
    nodes_hitrates: Any = None,
    nodes_hitrates_as_tensor: Any = None,
    base_values: Any = None,
    base_values_as_tensor: Any = None,
    post_transform: PostTransform = "NONE",
    # A regressor's.
    n_targets: int = 1,
    aggregate_function: Literal["SUM", "AVERAGE"] = "SUM",
    target_treeids: Any = None,
    target_nodeids: Any = None,
    target_ids: Any = None,
    target_weights: Any = None,
    target_weights_as_tensor: Any = None,
    # A classifier's.
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    class_treeids: Any = None,
    class_nodeids: Any = None,
    class_ids: Any = None,
    class_weights: Any = None,
    class_weights_as_tensor: Any = None,
) -> Any:
    """Translates the older ops, whose splits and leaves are in one list, each named by two ids."""
    unknown = set(nodes_modes) - set(_MODES)
    require(not unknown, f"`nodes_modes` = {min(unknown, default='')[:40]}")
    modes = np.array([*map(_MODES.index, nodes_modes)])
    is_split, names = modes != _MODES.index("LEAF"), (nodes_treeids << 32) + nodes_nodeids
    numbers = np.where(is_split, is_split.cumsum() - 1, ~((~is_split).cumsum() - 1))
    order = names.argsort()

    def number_of(tree_ids: Any, node_ids: Any) -> Any:
        wanted = (tree_ids << 32) + node_ids
        places = order[np.searchsorted(names, wanted, sorter=order) % len(names)]
        require((names[places] == wanted).all(), "a reference to a node that it lacks")
        return numbers[places]

    leaves = ~number_of(
        _either(target_treeids, class_treeids), _either(target_nodeids, class_nodeids)
    )
    weights = _either(
        target_weights_as_tensor, target_weights, class_weights_as_tensor, class_weights
    )
    sides = nodes_truenodeids, nodes_falsenodeids
    trees = Trees(
        roots=numbers[np.sort(np.unique(nodes_treeids, return_index=True)[1])],
        features=nodes_featureids[is_split],
        modes=modes[is_split],
        values=_either(nodes_values_as_tensor, nodes_values)[is_split],
        children=np.stack([number_of(nodes_treeids[is_split], ids[is_split]) for ids in sides], 1),
        missing_is_true=np.broadcast_to(nodes_missing_value_tracks_true, modes.shape)[is_split]
        != 0,
        members={},
        leaf_count=int((~is_split).sum()),
        weights=weights[leaves >= 0],  # A split's own weights are never added.
        weight_leaves=leaves[leaves >= 0],
        weight_outputs=_either(target_ids, class_ids)[leaves >= 0],
    )
    x, base = of_rank(as_floats(x), 2), _either(base_values_as_tensor, base_values, ())
    if c.op == "TreeEnsembleClassifier":
        labels = class_labels(c, classlabels_int64s, classlabels_strings)
        label, y = _classified(c, x, trees, base, labels, post_transform)
        return label, cast(y, torch.float32)
    y = summed(c, x, trees, n_targets)
    y = y if aggregate_function == "SUM" else call(aten.div.Tensor, y, len(trees.roots))
    return cast(transformed(_with_base(y, base), post_transform), torch.float32)


def _either(*attributes: Any) -> Any:
    """Returns the first of these that the node has, as an array."""
    return np.asarray(next(value for value in attributes if value is not None))


def _with_base(y: Value, base: Any) -> Any:
    return call(aten.add.Tensor, y, torch.tensor(base, dtype=y.dtype)) if len(base) else y


def _classified(
    c: Context, x: Value, trees: Trees, base: Any, labels: Any, post_transform: str
) -> tuple[Any, Any]:
    """Returns the label and the scores. Two classes may share one score, which is the second's."""
    if len(labels) != 2 or trees.weight_outputs.any():
        scores = _with_base(summed(c, x, trees, len(labels)), base)
        return best_class(c, labels, scores), transformed(scores, post_transform)
    require(
        len(base) <= 1 and post_transform != "SOFTMAX", "one score but two base values or SOFTMAX"
    )
    score = _with_base(summed(c, x, trees, 1), base)
    is_share = post_transform == "NONE" and (trees.weights >= 0).all()
    other = call(aten.rsub.Scalar, score, 1.0) if is_share else call(aten.neg.default, score)
    is_second = call(aten.gt.Scalar, reshape(score, score.shape[:-1]), 0.5 if is_share else 0.0)
    scores = transformed(concatenate([other, score], -1), post_transform)
    return labelled(c, labels, is_second), scores
