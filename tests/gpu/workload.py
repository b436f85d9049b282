"""Runs every kernel on awkward sizes, for compute-sanitizer to watch.

It takes the device. Given a model folder too, it runs batches of those models in place of the ops.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from sensorserve import extension
from sensorserve.diagnostics.compare import gradients
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.model.format.file import read_model
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.random_plans import PlanMaker
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.functions import Cell
from sensorserve.ops.plan.op import PLAN
from tests.support.models import small_model


def run_ops(kernels):
    for name, info in OPS.items():
        for dtype in {torch.float32, torch.float16} & set(info.dtypes):
            for sample in info.samples(TensorMaker(kernels.kind, dtype)):
                sample.call(info.function)
                gradients(info, info.function, sample)
        print(name)
    make = TensorMaker(kernels.kind, torch.float32)
    plan = PlanMaker(make, 1024, 4)  # It needs a workspace.
    plan.sample(make(3, plan.x.size), plan.recurrent(plan.x, 24, Cell.GRU)[-1]).call(PLAN)
    predictor = compile_model("m", 1, small_model("abcdefghi", "yz"), kernels).predictor
    for rows in (1, 77, 4099, 70001):
        predictor(np.random.default_rng(0).uniform(-1, 21, (rows, 9)))


def run_models(kernels, folder):
    """Its readings include missing ones, and indices that are in no table."""
    random = np.random.default_rng(0)
    for path in sorted(Path(folder).glob("*/1.safetensors")):
        stored = read_model(path)
        predictor = compile_model("m", 1, stored, kernels).predictor
        for rows in (1, 5, 141):
            shape = rows, stored.card.window, len(stored.card.inputs)
            odd = random.choice([-1, 25, np.nan], shape)
            usual = random.integers(3, size=shape)
            predictor.predict_windows(np.where(random.random(shape) < 0.01, odd, usual))
        print(path.parent.name)


def main(device, folder=None):
    kernels = extension.load(device)
    assert kernels.path, kernels.reason
    run_models(kernels, folder) if folder else run_ops(kernels)
    torch.get_device_module(device).synchronize()
    print("batch")


main(*sys.argv[1:])
