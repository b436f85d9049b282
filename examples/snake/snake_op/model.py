"""A model on the op. `python -m snake_op.model` fits it to a simulated signal, and saves it."""

import torch
from torch import Tensor, nn

import sensorserve
from snake_op import snake


class Vibration(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(2, width), nn.Linear(width, width)
        self.last = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(snake(self.second(snake(self.first(x)))))


def main() -> None:
    torch.manual_seed(0)
    x = torch.rand(512, 2) * torch.tensor([6.28, 1.0])
    y = x[:, 1:] * x[:, :1].sin()
    model = Vibration()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    print(sensorserve.save(model, x, name="vibration", inputs=["angle", "load"], outputs=["sway"]))


if __name__ == "__main__":
    main()
