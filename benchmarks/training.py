"""Times a whole training step of 9-64-64-2 SiLU on 256 rows, beside stock layers."""

import argparse
import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchmarks.stock import stock_layers
from benchmarks.timing import interleaved
from sensorserve import extension
from sensorserve.model import SensorRegressor
from sensorserve.training.models.mlp import Encoding, Hyperparameters, MlpTrainer, TrainingSet

STEPS = 50  # In each timed call.


def stepper(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def steps() -> torch.Tensor:
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss = nn.functional.huber_loss(model(x), y)
            loss.backward()
            optimiser.step()
        return loss

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    print("\n| Threads | Stock layers, µs | `SensorRegressor` | `train`'s step |\n|" + " --- |" * 4)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        x, y = torch.randn(256, 9, device=device), torch.randn(256, 2, device=device)
        model = SensorRegressor(9, 64, 2, 2, "silu").to(device)
        steps = {"stock": stepper(stock_layers(copy.deepcopy(model)), x, y)}
        steps["ours"] = stepper(model, x, y)
        torch.testing.assert_close(steps["ours"](), steps["stock"](), rtol=1e-3, atol=0)
        # Unlike the others, it also draws each batch and adds noise to it.
        rows = np.random.default_rng(0).standard_normal((20_000, 11), np.float32)
        examples = TrainingSet(
            rows[:, :9].copy(), rows[:, 9:].copy(), len(rows), Encoding(rows[:, :9], 0)
        )
        fit = MlpTrainer(
            examples,
            Hyperparameters(sensors=9, noise=0.1, steps=10**5),
            (0,),
            extension.load(device),
        )
        steps["fused"] = lambda fit=fit: fit.advance(STEPS)
        stock, *ours = (t / STEPS for t in interleaved(steps, rounds=21, seconds=0.05).values())
        print(f"| {threads} | {stock:,.0f} |", *(f"{t:,.0f} ({stock / t:.2f}) |" for t in ours))


if __name__ == "__main__":
    main()
