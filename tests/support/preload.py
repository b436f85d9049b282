"""Runs once, in the parent of the forked processes. It must load no kernels and no settings."""

import contextlib
import gc
import importlib

MODULES = [
    *("torch._dynamo", "torch._inductor.compile_fx", "pytest", "alembic.command"),
    *("sensorserve.cli", "sensorserve.server.run", "sensorserve.stream.run", "sensorserve.local"),
    *("sensorserve.convert.from_module", "sensorserve.training.publish"),
    "sensorserve.feedback.storage.database",
]

gc.disable()
torch = importlib.import_module("torch")
for name in MODULES:
    with contextlib.suppress(ImportError):  # A GPU host may lack the web stack.
        importlib.import_module(name)
# The first trace is the slow one. It asks for the GPUs, after which a fork could not use them.
if torch.version.cuda is None:
    torch.compile(torch.nn.Linear(2, 2), backend="eager", dynamic=True)(torch.zeros(3, 2))
    torch.compiler.reset()
gc.freeze()
gc.enable()
