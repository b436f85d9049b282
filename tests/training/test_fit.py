"""The fused training step, and the graph that a fitted model becomes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from sensorserve import extension
from sensorserve.extension.builder.recipe import VARIANT_FLAGS
from sensorserve.extension.variants import Variants
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.verify import verify
from sensorserve.training.data.lag_features import box_edges
from sensorserve.training.models import mlp as fitting
from sensorserve.training.models.blend import Ensemble, Fitted
from sensorserve.training.models.mlp import (
    Encoding,
    Examples,
    Fit,
    Recipe,
    as_layers,
    new_parameters,
)
from sensorserve.training.models.ridge import Linear
from sensorserve.training.models.to_graph import as_network, most_bins

RECIPES = {
    "plain": Recipe(sensors=7, steps=8),
    "one-narrow-layer": Recipe(sensors=1, hidden_features=3, hidden_layers=1, steps=8, noise=0.3),
    "encoded": Recipe(sensors=5, hidden_features=83, bins=37, dropout=0.2, weight_decay=1, steps=8),
    "deep": Recipe(sensors=19, hidden_layers=4, activation="elu", bins=4, noise=0.1, steps=8),
    "wide": Recipe(sensors=300, hidden_features=272, activation="relu", dropout=0.3, steps=8),
}


def examples(recipe):
    random = np.random.default_rng(0)
    x = random.standard_normal((700, recipe.sensors), np.float32)
    x[:, 0] = x[:, 0].round()  # It has fewer values than bins.
    y = 2 * np.sin(x[:, :1]) + random.standard_normal((700, 3), np.float32)
    y[random.random(y.shape) < 0.2] = np.nan
    return Examples(x, y, 600, Encoding.of(x[:600], recipe.bins))


@pytest.mark.parametrize("variant", VARIANT_FLAGS)
@pytest.mark.parametrize("name", RECIPES)
def test_the_fused_step_is_pytorchs(name, variant, monkeypatch, request):
    kernels, recipe = extension.load("cpu"), RECIPES[name]
    variants = Variants(kernels.path)
    if variant not in variants.supported():
        pytest.skip(f"this CPU lacks {variant}")
    request.addfinalizer(partial(variants.select, variants.current()))
    variants.select(variant)
    fused, plain = (
        Fit(examples(recipe), recipe, (0,), k) for k in (kernels, replace(kernels, path=None))
    )
    start = fused.parameters.copy()
    for each, unused in ((fused, "adamw"), (plain, "run_fit")):
        with monkeypatch.context() as patch:
            patch.setattr(fitting, unused, None)
            each.advance(3)
            each.advance(5)
    ours, theirs = fused.parameters - start, plain.parameters - start
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def test_the_fused_step_refuses_arrays_that_do_not_fit():
    recipe, kernels = RECIPES["plain"], extension.load("cpu")
    for wrong in ({"whole": 9000}, {"y": np.zeros((700, 3))}, {"y": np.zeros((9, 3), "f")}):
        with pytest.raises(ValueError, match=r"out of range|dense float32"):
            Fit(replace(examples(recipe), **wrong), recipe, (0,), kernels).advance(1)


@pytest.mark.parametrize(
    ("lags", "sensors", "read"),
    [(0, 4, 4), (0, 2000, 256), (0, 2000, 16), (0, 400, 128), (32, 5, 4), (128, 11, 11)],
)
def test_the_largest_models_are_one_row_program(lags, sensors, read):
    random, edges = np.random.default_rng(0), box_edges(lags, sensors)
    boxes = len(edges) - 1
    columns, bins = boxes * read, most_bins(boxes * sensors, boxes * read)
    recipe = Recipe(sensors=read, hidden_features=128, hidden_layers=3, bins=bins, on_linear=True)
    encoding = Encoding.of(random.standard_normal((999, columns), np.float32), bins)
    size = len(new_parameters(recipe, columns, 2, random))
    weights = torch.from_numpy(random.standard_normal((4, size), np.float32) / 12)
    members = [as_layers(each, recipe, encoding, 2) for each in weights]
    linear = Linear(
        random.standard_normal((len(edges) - 1, sensors, 2), np.float32) / 50, np.ones(2, "f")
    )
    ensemble = Ensemble(recipe, np.arange(sensors - read, sensors), encoding, members)
    network = as_network(Fitted.blend(linear, ensemble, np.array([1, 0.25], "f")), edges)
    runner = CpuRunner(network.graph)
    assert verify(network, runner) < 1e-4
    assert runner.compiled.ops == ["row_program"]
