"""Describes `tree_ensemble` for the op table: a plan of one forest, beside the op's reference.

A sample is x, a plan's two arguments, and then the forest, which only the reference reads.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.ops.opinfo.plans import run_plan
from sensorserve.ops.opinfo.random_plans import PlanMaker
from sensorserve.ops.plan.forests import add_forest
from sensorserve.ops.trees import op
from sensorserve.ops.trees.forest import Forest


def random_forest(
    seed: int, trees: int, leaves: int, features: int, outputs: int = 1, odd: float = 0.2
) -> Forest:
    """Returns float32 trees of so many leaves, whose thresholds are multiples of 1/64.

    The share `odd` of the splits send NaN right, and as many have several thresholds.
    """
    random, roots, children = np.random.default_rng(seed), list[int](), list[list[int]]()
    for tree in range(trees):
        nodes = [~(tree * leaves + leaf) for leaf in range(leaves)]
        for i in (random.random(leaves - 1) * np.arange(leaves - 1, 0, -1)).astype(int):
            children.append(nodes[i : i + 2])
            nodes[i : i + 2] = [len(children) - 1]
        roots += nodes
    splits = len(children)
    counts = np.where(random.random(splits) < odd, random.integers(2, 8, splits), 1)
    climbed, ends = random.integers(1, 12, counts.sum()).cumsum(), counts.cumsum()
    steps = np.repeat(random.integers(-100, 100, splits) - climbed[ends - 1], counts) + climbed
    whole = roots, random.integers(features, size=splits), np.reshape(children, (-1, 2)), counts
    roots32, columns, children32, counts32 = (
        torch.from_numpy(np.array(a, np.int32)) for a in whole
    )
    return Forest(
        *(roots32, columns, children32, torch.from_numpy(random.random(splits) < odd), counts32),
        torch.from_numpy(steps / 64).float(),
        torch.from_numpy(random.normal(size=(trees * leaves, outputs)) / trees**0.5).float(),
    )


def _sample(make: TensorMaker, x: Tensor, forest: Forest) -> Sample:
    plan = PlanMaker(make, x.shape[1])
    forest = Forest(*(t.to(x) if t.is_floating_point() else t.to(x.device) for t in forest))
    return Sample(*plan.sample(x, add_forest(plan, plan.x, forest)).args, *forest)


def _samples(make: TensorMaker) -> Iterator[Sample]:
    """They reach the walk and each size of sweep. Readings are on thresholds, or missing."""
    shapes = (83, 7, 31, 1), (1, 203, 5, 1), (40, 3, 256, 19), (23, 5, 9, 3), (211, 2, 400, 2)
    for seed, (rows, trees, leaves, outputs) in enumerate(shapes):
        x = (make(rows, 5) * 64).round() / 64
        x[x * 64 % 11 == 0] = torch.nan
        yield _sample(make, x, random_forest(seed, trees, leaves, 5, outputs))


def _reference(x: Tensor, constants: Tensor, code: Any, *forest: Tensor) -> Tensor:
    # The sum is constant between the thresholds, so its gradient is 0.
    return op.reference(x.detach(), *(t.detach() for t in forest)) + 0 * x[:, :1].nan_to_num()


TREE_INFO = OpInfo(
    "tree_ensemble",
    lambda x, constants, code, *_: run_plan(x, constants, code),
    _reference,
    _samples,
    lambda make: [_sample(make, make(2, 2), random_forest(0, 2, 4, 2))],
    lambda make, rows: _sample(make, make(rows, 9), random_forest(0, 20, 31, 9, odd=0)),
    differentiable=1,
    inductor=False,
    dtypes=(torch.float32, torch.float64),  # Narrower types cannot hold its tables' indices.
)
