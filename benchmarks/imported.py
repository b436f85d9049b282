"""Times each sequence model, imported from ONNX, beside its saved twin on one thread.

    python -m benchmarks.imported [--dynamo]

A figure is the import's time over the twin's: the median of the rounds, then their range.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import hardware, ratio_with_spread, turns
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.convert.from_module import Interface
from sensorserve.convert.module_graph import graph_of
from sensorserve.convert.onnx.from_onnx import read_onnx
from tests.support.onnx_files import export
from tests.support.sequence_models import MODELS

WINDOWS = 1, 64, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    dynamo = parser.parse_args().dynamo
    torch.set_num_threads(1)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print(f"{hardware('cpu')}, one thread, torch {torch.__version__}\n")
    print("| Model |", " | ".join(f"{rows:,}" for rows in WINDOWS), "|")
    print("| --- " * (1 + len(WINDOWS)) + "|")
    for name, (make, shape) in MODELS.items():
        torch.manual_seed(0)
        module, x = make().eval(), torch.randn(max(WINDOWS), *shape)
        with tempfile.TemporaryDirectory() as folder:
            path = export(module, x[:2], Path(folder, "model.onnx"), dynamo=dynamo)
            imported = Compiled(read_onnx(path, Interface()).network.graph)
        twin, cells = Compiled(graph_of(module, x[:2])), []
        for rows in WINDOWS:
            calls = {"imported": partial(imported, x[:rows]), "twin": partial(twin, x[:rows])}
            torch.testing.assert_close(calls["imported"](), calls["twin"](), rtol=0, atol=1e-4)
            times = turns(calls, rounds=7, seconds=0.03)
            cells.append(ratio_with_spread(times["imported"], times["twin"]))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
