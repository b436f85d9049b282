"""Ordinary PyTorch models, as users write them."""

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, inputs=16, width=64, blocks=3, outputs=2):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.GELU(),
                nn.Dropout(0.1),
                nn.Linear(width, width),
            )
            for _ in range(blocks)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Gated(nn.Module):
    """Gated blocks, and a linear bypass from the inputs to the outputs."""

    def __init__(self, inputs=16, width=64, blocks=2, outputs=2):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.gates = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(blocks))
        self.bypass = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x):
        h = self.first(x)
        for gate in self.gates:
            value, opening = gate(h).chunk(2, -1)
            h = h + torch.tanh(value) * torch.sigmoid(opening)
        return self.last(h) + self.bypass(x)


class Attention(nn.Module):
    def __init__(self, inputs=8, window=16, width=32, heads=4, outputs=2):
        super().__init__()
        self.embed, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.positions = nn.Parameter(torch.randn(window, width) / 4)
        self.layer = nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True)

    def forward(self, x):
        return self.last(self.layer(self.embed(x) + self.positions)[:, -1])


class Convolution(nn.Module):
    def __init__(self, inputs=8, width=32, kernel=3, outputs=2):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(inputs, width, kernel, padding=1),
            nn.BatchNorm1d(width),
            nn.ReLU(inplace=True),
            nn.Conv1d(width, width, kernel, dilation=2),
            nn.GELU(),
        )
        self.last = nn.Linear(width, outputs)

    def forward(self, x):
        return self.last(self.layers(x.transpose(1, 2)).mean(-1))


def classifier(inputs=6, width=24, classes=4):
    return nn.Sequential(
        nn.BatchNorm1d(inputs),
        nn.Linear(inputs, width),
        nn.BatchNorm1d(width),
        nn.LeakyReLU(0.1),
        nn.Dropout(),
        nn.Linear(width, classes),
        nn.Softmax(-1),
    )


class Ensemble(nn.Module):
    """A piecewise-linear encoding of each input, and the mean over several networks."""

    def __init__(self, inputs=5, bins=6, members=4, dim=0):
        super().__init__()
        self.register_buffer("edges", torch.randn(inputs, bins + 1).sort().values)
        self.members = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs * bins, 12), nn.SiLU(), nn.Linear(12, 2))
            for _ in range(members)
        )
        self.dim = dim

    def forward(self, x):
        encoded = ((x[..., None] - self.edges[:, :-1]) / self.edges.diff()).clamp(0, 1).flatten(1)
        return torch.stack([member(encoded) for member in self.members], self.dim).mean(self.dim)


class Recurrent(nn.Module):
    def __init__(self, inputs=3, width=8):
        super().__init__()
        self.gru = nn.GRU(inputs, width, batch_first=True)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return functional.softplus(self.last(self.lstm(self.gru(x)[0])[0][:, -1])).squeeze(-1)


class Function(nn.Module):
    """Computes function(x, *layers)."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def as_if_trained(module):
    """Gives the normalising layers values of their own, which ones and zeros would not test."""
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.LayerNorm):
                for tensor in (*layer.parameters(), *layer.buffers()):
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
    return module.eval()
