"""Runs the op table's checks on a specially built CPU library: `instrumented.py LIBRARY`."""

import sys

import torch

from sensorserve.diagnostics.checks import check_forward, compare_gradients
from sensorserve.extension import Extension, adopt
from sensorserve.ops.records import OPS

if __name__ == "__main__":
    torch.set_num_threads(1)
    adopt(Extension("cpu", "built", "", sys.argv[1]))
    for record in OPS.values():
        for check in (check_forward(record, "cpu"), compare_gradients(record, "cpu")):
            assert check.passed, f"{record.name}: {check.reason}"
    print(f"{len(OPS)} ops passed")
