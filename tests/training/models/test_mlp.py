"""The fused training step."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sensorserve import extension
from sensorserve.extension.builder.recipe import VARIANT_FLAGS
from sensorserve.extension.variants import CpuVariants
from sensorserve.training.models import mlp
from sensorserve.training.models.mlp import (
    Encoding,
    Hyperparameters,
    MlpTrainer,
    TrainingSet,
)

RECIPES = {
    "plain": Hyperparameters(sensors=7, steps=8),
    "one-narrow-layer": Hyperparameters(
        sensors=1, hidden_features=3, hidden_layers=1, steps=8, noise=0.3
    ),
    "encoded": Hyperparameters(
        sensors=5, hidden_features=83, bins=37, dropout=0.2, weight_decay=1, steps=8
    ),
    "deep": Hyperparameters(
        sensors=19, hidden_layers=4, activation="elu", bins=4, noise=0.1, steps=8
    ),
    "wide": Hyperparameters(
        sensors=300, hidden_features=272, activation="relu", dropout=0.3, steps=8
    ),
}


def examples(recipe):
    random = np.random.default_rng(0)
    x = random.standard_normal((700, recipe.sensors), np.float32)
    x[:, 0] = x[:, 0].round()  # It has fewer values than bins.
    y = 2 * np.sin(x[:, :1]) + random.standard_normal((700, 3), np.float32)
    y[random.random(y.shape) < 0.2] = np.nan
    return TrainingSet(x, y, 600, Encoding(x[:600], recipe.bins))


@pytest.mark.parametrize("variant", VARIANT_FLAGS)
@pytest.mark.parametrize("name", RECIPES)
def test_the_fused_step_is_pytorchs(name, variant, monkeypatch, request):
    kernels, recipe = extension.load("cpu"), RECIPES[name]
    variants = CpuVariants(kernels.path)
    if variant not in variants.supported():
        pytest.skip(f"this CPU lacks {variant}")
    request.addfinalizer(partial(variants.select, variants.current()))
    variants.select(variant)
    fused, plain = (
        MlpTrainer(examples(recipe), recipe, (0,), k)
        for k in (kernels, replace(kernels, path=None))
    )
    start = fused.parameters.copy()
    for each, unused in ((fused, "adamw"), (plain, "run_fit")):
        with monkeypatch.context() as patch:
            patch.setattr(mlp, unused, None)
            each.advance(3)
            each.advance(5)
    ours, theirs = fused.parameters - start, plain.parameters - start
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def test_the_fused_step_refuses_arrays_that_do_not_fit():
    recipe, kernels = RECIPES["plain"], extension.load("cpu")
    for wrong in ({"measured_rows": 9000}, {"y": np.zeros((700, 3))}, {"y": np.zeros((9, 3), "f")}):
        with pytest.raises(ValueError, match=r"out of range|dense float32"):
            MlpTrainer(replace(examples(recipe), **wrong), recipe, (0,), kernels).advance(1)
