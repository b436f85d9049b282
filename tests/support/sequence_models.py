"""Ordinary models over time. `MODELS` and `MIXES` map a name to its maker and one input's shape."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional


class Recurrent(nn.Module):
    def __init__(self, kind, inputs, width, layers):
        super().__init__()
        self.cell, self.last = kind(inputs, width, layers, batch_first=True), nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.cell(x)[0][:, -1])


class Tcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(8, 32, 1), nn.Linear(32, 2)
        self.layers = nn.ModuleList(nn.Conv1d(32, 32, 3, dilation=2**k) for k in range(4))

    def forward(self, x):
        x = self.first(x.transpose(1, 2))
        for k, layer in enumerate(self.layers):
            x = x + layer(functional.pad(x, (2 * 2**k, 0))).relu()
        return self.last(x[:, :, -1])


class Cnn(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv1d(8, 32, 5, padding=2), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(32, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
            *(nn.Flatten(), nn.Linear(32, 2)),
        )

    def forward(self, x):
        return super().forward(x.transpose(1, 2))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 2)
        self.places = nn.Parameter(torch.randn(32, 32) / 10)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, activation="gelu")
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        return self.last(self.layers(self.first(x) + self.places)[:, -1])


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(20, 8)
        self.layers = nn.Sequential(
            nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def forward(self, x):
        kind = self.kinds(x[:, 0].long().clamp(0, 19))
        return self.layers(torch.cat([kind, x[:, 1:].abs().log1p()], 1))


class BidirectionalGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(6, 24, 2, batch_first=True, bidirectional=True)
        self.last = nn.Linear(48, 3)

    def forward(self, x):
        states = self.cell(x)[1]
        return self.last(torch.cat([states[-2], states[-1]], 1))


class ConvLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(12, 24, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2))
        self.rest = Recurrent(nn.LSTM, 24, 40, 1)

    def forward(self, x):
        return self.rest(self.first(x.transpose(1, 2)).transpose(1, 2))


class DepthwiseCnn(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv1d(6, 32, 7, stride=2, padding=3), nn.GroupNorm(4, 32), nn.SiLU()),
            *(nn.Conv1d(32, 32, 5, stride=2, padding=2, groups=32), nn.Conv1d(32, 48, 1)),
            *(nn.GroupNorm(4, 48), nn.SiLU(), nn.AdaptiveAvgPool1d(1)),
            *(nn.Flatten(), nn.Linear(48, 2)),
        )

    def forward(self, x):
        return super().forward(x.transpose(1, 2))


class CausalEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(10, 48), nn.Linear(48, 2)
        self.places = nn.Parameter(torch.randn(24, 48) / 10)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(24))
        layer = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(48), enable_nested_tensor=False)

    def forward(self, x):
        x = self.layers(self.first(x) + self.places, self.mask, is_causal=True)
        return self.last(x.mean(1))


class PooledLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.LSTM(10, 48, batch_first=True), nn.Linear(48, 2)
        self.score = nn.Sequential(nn.Linear(48, 24), nn.Tanh(), nn.Linear(24, 1))

    def forward(self, x):
        states = self.cell(x)[0]
        return self.last((self.score(states).softmax(1) * states).sum(1))


MODELS = {
    "GRU": (partial(Recurrent, nn.GRU, 8, 32, 1), (32, 8)),
    "LSTM": (partial(Recurrent, nn.LSTM, 8, 64, 2), (32, 8)),
    "Wide LSTM": (partial(Recurrent, nn.LSTM, 128, 96, 2), (64, 128)),
    "TCN": (Tcn, (32, 8)),
    "CNN": (Cnn, (32, 8)),
    "Encoder": (Encoder, (32, 8)),
    "Embedded": (Embedded, (9,)),
}
MIXES = {
    "Bidirectional GRU": (BidirectionalGru, (40, 6)),
    "Conv LSTM": (ConvLstm, (60, 12)),
    "Depthwise CNN": (DepthwiseCnn, (128, 6)),
    "Causal encoder": (CausalEncoder, (24, 10)),
    "Pooled LSTM": (PooledLstm, (48, 10)),
    "Long GRU": (partial(Recurrent, nn.GRU, 4, 16, 1), (512, 4)),
}
