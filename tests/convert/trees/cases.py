"""Fits small ensembles, and serves them."""

import numpy as np
import pandas as pd

import sensorserve
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.model.format.file import read_model

LIGHT = {"n_estimators": 8, "num_leaves": 9, "verbose": -1, "n_jobs": 1}
BOOST = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}
FOREST = {"n_estimators": 6, "max_depth": 6, "random_state": 0}
HIST = {"max_iter": 6, "max_leaf_nodes": 9}
KINDS = ["pump", "fan", "mill", "kiln", "belt"]  # Not in the order of the alphabet.


def plant(rows=600, seed=0, *, gaps=True):
    """Readings with two decimals, so that many lie on thresholds, and their target."""
    random = np.random.default_rng(seed)
    x = (random.normal(size=(rows, 3)) * [1, 40, 3] + [0, 1013, 0]).round(2)
    x[random.random(rows) < 0.25, 0] = 0
    y = np.sin(x[:, 0]) + 2 * (x[:, 0] == 0) + (x[:, 1] - 1013) / 40 + np.abs(x[:, 2]) / 3 + 5
    if gaps:
        x[lost := random.random(rows) < 0.15, 2] = np.nan
        y += 3 * lost
    return x, y


def frame(rows=600, seed=0, labels=KINDS, *, ordered=False):
    """The same with names, and a category in the middle that is sometimes missing."""
    (x, y), codes = plant(rows, seed), np.random.default_rng(seed).integers(-1, len(labels), rows)
    kind = pd.Categorical.from_codes(codes, labels, ordered)
    table = pd.DataFrame({"flow rate": x[:, 0], "kind": kind, "P": x[:, 1], "T": x[:, 2]})
    return table, y + np.array([2, 0, 3, 0.5, 1, 4])[codes]


def grades(y, count=3):
    return np.digitize(y, np.quantile(y, np.arange(1, count) / count))


def assert_same_values(found, wanted):
    wanted = np.reshape(wanted, found.shape)
    np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=1e-6)


def readings_of(rows, card):
    """A frame as readings, with the index that the card gives each label."""
    pairs = zip(card.inputs, rows.items(), strict=True)
    return np.column_stack([[*map(c.index_of, v)] if c.labels else v for c, (_, v) in pairs])


def served(path):
    """Loads a file with all its checks. It must be one plan, which the fused call runs."""
    model = compile_and_check("trees", 1, read_model(path))
    assert (model.report.ops, model.predictor.run.compiled.ops) == (
        ["plan", "tree_ensemble"],
        ["plan"],
    )
    assert model.predictor.fused_call is not None
    return model.predictor


def saved(fitted, example, folder, **options):
    return served(sensorserve.save(fitted, example, "trees", folder, **options))
