"""`instrumented.py LIBRARY` runs the ops' checks and a training step on a special CPU build."""

import sys

import numpy as np
import torch

from sensorserve.diagnostics.checks import check_forward, compare_gradients
from sensorserve.extension import Extension, adopt
from sensorserve.ops.opinfo.table import OPS
from sensorserve.training.models.mlp import MlpTrainer
from tests.training.models.test_mlp import RECIPES, examples

if __name__ == "__main__":
    torch.set_num_threads(1)
    adopt(kernels := Extension("cpu", "built", "", sys.argv[1]))
    for recipe in (RECIPES["one-narrow-layer"], RECIPES["encoded"]):
        (fit := MlpTrainer(examples(recipe), recipe, (0,), kernels)).advance(2)
        assert np.isfinite(fit.parameters).all()
    for record in OPS.values():
        for check in (check_forward(record, "cpu"), compare_gradients(record, "cpu")):
            assert check.passed, f"{record.name}: {check.reason}"
    print(f"{len(OPS)} ops passed")
