"""Times a whole training step of 9-64-64-2 SiLU on 256 rows, beside stock layers."""

import argparse
import copy
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.stock import stock_layers
from benchmarks.timing import interleaved
from sensorserve.model import SensorRegressor

OPTIMISERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=1e-3),
    "AdamW, fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
}


def stepper(model: nn.Module, name: str, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    optimiser = OPTIMISERS[name](model.parameters())

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimiser.step()
        return loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    print("\n| Optimiser | Threads | Ours, µs | Stock layers, µs | Speed-up |\n|" + " --- |" * 5)
    for name in OPTIMISERS:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            x, y = torch.randn(256, 9, device=device), torch.randn(256, 2, device=device)
            model = SensorRegressor(9, 64, 2, 2, "silu").to(device)
            models = {"ours": model, "stock": stock_layers(copy.deepcopy(model))}
            steps = {label: stepper(each, name, x, y) for label, each in models.items()}
            for _ in range(5):
                torch.testing.assert_close(steps["ours"](), steps["stock"]())
            ours, stock = interleaved(steps, rounds=21, seconds=0.03).values()
            print(f"| {name} | {threads} | {ours:,.0f} | {stock:,.0f} | {stock / ours:.2f} |")


if __name__ == "__main__":
    main()
