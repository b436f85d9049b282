"""A forest gives the same leaves in a plan as in a plain walk, whichever way the kernel takes."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model.format.network import measure_shapes
from sensorserve.ops.opinfo.trees import random_forest
from sensorserve.ops.plan.op import PLAN, reference
from sensorserve.ops.plan.steps import StepKind
from sensorserve.ops.trees.forest import Forest, at_most, category_thresholds
from sensorserve.ops.trees.op import TREE_ENSEMBLE


def walked(forest, row):
    """One row's sum, by the description of a Forest, in the order of the trees."""
    roots, features, children, missing_right, counts, thresholds, leaves = forest.arrays()
    own = [thresholds[a:b] for a, b in pairwise([0, *counts.cumsum()])]
    total = np.zeros_like(leaves[0])
    for node in roots:
        while node >= 0:
            value = row[features[node]]
            right = missing_right[node] if math.isnan(value) else (value > own[node]).sum() % 2
            node = children[node, int(right)]
        total += leaves[~node]
    return total


def compiled(forest, x, *, narrow=False):
    nodes = [Node()]
    nodes.append(Node(TREE_ENSEMBLE, (nodes[0], *forest)))
    if narrow:
        nodes.append(Node(torch.ops.aten._to_copy.default, (nodes[1],), {"dtype": torch.float32}))
    graph = Graph(nodes[:1], nodes[1:], nodes[-1:])
    measure_shapes(graph, x)
    run = Compiled(graph.to(x.device))
    assert run.diagnosed_ops == ["plan", "tree_ensemble"]
    return run


def swept_from(run):
    (step,) = (step for step in run.plan.plan.steps if step.kind == StepKind.TREES)
    return step.function


def on_thresholds(forest, rows, features, seed):
    """Readings on a threshold, beside one, missing or infinite."""
    random, thresholds = np.random.default_rng(seed), forest.thresholds.numpy()
    x = random.choice([*thresholds, thresholds.dtype.type(0)], (rows, features))
    x = np.nextafter(x, x + random.integers(-1, 2, x.shape).astype(x.dtype))
    odd = random.random(x.shape) < 0.1
    x[odd] = random.choice([np.nan, np.nan, np.inf, -np.inf, -0.0], odd.sum())
    return torch.from_numpy(x)


SHAPES = {  # Trees, leaves, features, outputs, the share of odd splits; and whether it is swept.
    "boosted": ((40, 31, 9, 1, 0), True),
    "missing and categories": ((9, 14, 3, 1, 0.4), True),
    "several outputs": ((5, 20, 4, 11, 0.2), True),
    "256 leaves": ((3, 256, 2, 1, 0), True),
    "deep": ((3, 700, 6, 2, 0.2), False),
    "no split": ((3, 1, 2, 2, 0), False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_batch_has_the_bits_of_a_plain_walk(device, shape, dtype):
    sizes, is_swept = SHAPES[shape]
    forest = random_forest(1, *sizes)
    thresholds = forest.thresholds.to(dtype)
    if not sizes[-1]:  # Then a feature has too many thresholds for one ranking.
        thresholds += torch.arange(len(thresholds), dtype=dtype) * torch.finfo(dtype).eps * 4
    forest = forest._replace(thresholds=thresholds, leaves=forest.leaves.to(dtype))
    x = on_thresholds(forest, 211, sizes[2], 0)
    run, wanted = compiled(forest, x.to(device)), np.array([walked(forest, r) for r in x.numpy()])
    assert (0 < swept_from(run) <= 96) == is_swept
    for rows in (1, 2, 31, 33, 65, 96, 211):
        np.testing.assert_array_equal(run(x[:rows].to(device)).cpu().numpy(), wanted[:rows])
    np.testing.assert_allclose(TREE_ENSEMBLE(x, *forest), wanted, atol=1e-5)
    np.testing.assert_allclose(reference(x.to(device), *run.plan.plan).cpu(), wanted, atol=1e-5)


def test_every_variant_and_the_gpu_give_those_bits(backend, device):
    for sizes in ((7, 20, 4, 1), (5, 9, 3, 3)):
        forest = random_forest(2, *sizes)
        x = on_thresholds(forest, 70, sizes[2], 1)
        plan, wanted = compiled(forest, x).plan.plan, [walked(forest, row) for row in x.numpy()]
        for rows in (1, 70):
            found = PLAN(x[:rows].to(device), plan.constants.to(device), plan.code)
            np.testing.assert_array_equal(found.cpu().numpy(), wanted[:rows])


def stump(thresholds, missing_right=False):
    whole = [0], [0], [[~0, ~1]], [len(thresholds)]
    roots, features, children, counts = (torch.tensor(v, dtype=torch.int32) for v in whole)
    thresholds = torch.from_numpy(thresholds)
    leaves = torch.tensor([[0], [1]], dtype=thresholds.dtype)
    return Forest(
        roots, features, children, torch.tensor([missing_right]), counts, thresholds, leaves
    )


def test_float64_readings_are_compared_unrounded_in_one_direct_call(device):
    x = torch.tensor([[1.3], [math.nextafter(1.3, 2)]], dtype=torch.float64)
    run = compiled(stump(np.array([1.3])), x, narrow=True)
    assert (run(x).tolist(), run.plan.direct(x).dtype) == ([[0], [1]], torch.float32)


def test_only_a_missing_reading_passes_an_infinite_threshold(device):
    x = torch.tensor([[math.nan], [math.inf], [3e38], [0]])
    assert compiled(stump(np.float32([np.inf]), True), x)(x).tolist() == [[1], [0], [0], [0]]


@pytest.mark.parametrize("strictly", [False, True])
def test_a_float64_limit_becomes_the_float32_threshold_with_its_answers(strictly):
    limits = np.array([0.1, 0.5, -0.1, 0, 1e-50, 1e300, -1e30, 16777217])
    for limit, threshold in zip(
        limits, at_most(limits, np.float32, strictly=strictly), strict=True
    ):
        with np.errstate(over="ignore"):
            x = np.nextafter(threshold, np.float32([-np.inf, threshold, np.inf])).astype(float)
        assert (x <= threshold).tolist() == (x < limit if strictly else x <= limit).tolist()


def test_a_split_on_categories(device):
    x = torch.tensor([-1, -0.5, 0, 0.9, 1, 2, 3, 4, 4.5, 5, 900, 901])[:, None]
    forest = stump(category_thresholds(np.array([4]), [3, 0, 4, 900], np.float32)[1])
    assert compiled(forest, x)(x)[:, 0].tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 0]


def changed(name, index, value):
    forest = random_forest(0, 2, 5, 3, odd=1)
    getattr(forest, name)[index] = value
    return forest


FAULTS = {
    "a loop": (changed("children", (0, 0), 0), "two parents"),
    "a child that is not there": (changed("children", (0, 0), 99), "each split and leaf once"),
    "a feature that is not there": (changed("features", 0, 3), "not among its 3"),
    "a count that is too large": (changed("threshold_counts", 0, 99), "do not fit"),
    "thresholds out of order": (changed("thresholds", 0, 99), "must ascend"),
    "NaN": (changed("thresholds", -1, math.nan), "none may be NaN"),
    "the wrong type": (stump(np.zeros(1)), "thresholds cannot be torch.float64"),
}


@pytest.mark.parametrize(("forest", "words"), FAULTS.values(), ids=FAULTS)
def test_what_is_not_a_forest_is_refused(forest, words):
    with pytest.raises(ValueError, match=words):
        TREE_ENSEMBLE(torch.zeros(2, 3), *forest)


def test_damaged_tables_keep_the_kernel_within_its_memory(device):
    """A plan's check cannot see its constants. A read far outside them would end the process."""
    forest, random = random_forest(0, 6, 20, 4), np.random.default_rng(0)
    x = on_thresholds(forest, 96, 4, 0)
    constants, code = compiled(forest, x).plan.plan
    for _ in range(30):
        damaged = constants.clone()
        places = torch.from_numpy(random.integers(len(damaged), size=200))
        damaged[places] = torch.tensor(random.choice([-1, 255, 256, 1e6, 2**24, -1e9], 200)).float()
        for rows in (1, 96):
            assert PLAN(x[:rows].to(device), damaged.to(device), code).shape == (rows, 1)
