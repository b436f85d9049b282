"""Runs every kernel on awkward sizes, for compute-sanitizer to watch. It takes the device."""

import sys

import numpy as np
import torch

from sensorserve import extension
from sensorserve.diagnostics.compare import gradients
from sensorserve.inference.prepare import compile_model
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.random_plans import PlanMaker
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.functions import Cell
from sensorserve.ops.plan.op import PLAN
from tests.support.models import small_model


def main(device):
    kernels = extension.load(device)
    assert kernels.path, kernels.reason
    for name, info in OPS.items():
        for dtype in {torch.float32, torch.float16} & set(info.dtypes):
            for sample in info.samples(TensorMaker(device, dtype)):
                sample.call(info.function)
                gradients(info, info.function, sample)
        print(name)
    plan = PlanMaker(make := TensorMaker(device, torch.float32), 1024, 4)  # It needs a workspace.
    plan.sample(make(3, plan.x.size), plan.recurrent(plan.x, 24, Cell.GRU)[-1]).call(PLAN)
    predictor = compile_model("m", 1, small_model("abcdefghi", "yz"), kernels).predictor
    for rows in (1, 77, 4099, 70001):
        predictor(np.random.default_rng(0).uniform(-1, 21, (rows, 9)))
    torch.get_device_module(device).synchronize()
    print("batch")


main(*sys.argv[1:])
