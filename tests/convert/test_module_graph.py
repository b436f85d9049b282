"""Modules are saved as teams write them, and a refusal names the line to change."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sensorserve
from sensorserve.convert.from_module import Interface
from sensorserve.convert.from_pt2 import read_exported
from sensorserve.errors import SensorserveError
from sensorserve.model import compile_for_inference
from sensorserve.model.format.file import ModelFileError
from sensorserve.registry.open import open_model
from tests.support.modules import Function, as_if_trained

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(module, example, folder):
    sensorserve.save(module, example, name="m", models=folder)
    predictor = open_model(folder, "m", None).predictor

    def predict(x):
        windows = x.double().numpy().reshape(len(x), -1, x.shape[-1])
        return predictor.predict_series([(w[:-1], w[-1:]) for w in windows]).predictions

    return predict


def numbers(*row):
    return lambda rows: torch.randn(rows, *row)


def classes(rows):
    return torch.randint(5, (rows, 3))


def linear(function):
    return lambda: Function(function, nn.Linear(3, 3))


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1, **options)


def ghost_batches(size):
    def forward(x, norm):
        return torch.cat([norm(part) for part in x.chunk(int(np.ceil(x.shape[0] / size)))])

    return lambda: Function(forward, nn.BatchNorm1d(3))


def with_numpy_state(x, lstm):
    rows = int(x.shape[0])
    state = torch.from_numpy(np.zeros((2, rows, 4), np.float32)), torch.zeros(2, rows, 4)
    return lstm(x, state)[0].reshape(rows * 5, 8)[:, 0].view(rows, 5)


def bags(x, *layers):
    weighted = layers[-1](x, per_sample_weights=x / 2)
    return torch.cat([*(layer(x) for layer in layers), weighted], 1)


def every_bag():
    modes = [(mode, padding) for mode in ("max", "mean", "sum") for padding in (None, 1)]
    layers = (nn.EmbeddingBag(5, 2, mode=mode, padding_idx=padding) for mode, padding in modes)
    return Function(bags, nn.EmbeddingBag(5, 2, max_norm=0.5), *layers)


def filled_in(x, a):
    y = x.new_empty(len(x), 2)
    y[:, 0], y[:, 1] = a(x).take_along_dim(x.argmax(1, keepdim=True), 1)[:, 0], x[:, 0]
    return y


class ReadsItsBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("used", torch.tensor([True, False, True]))
        self.register_buffer("cache", torch.zeros(2))

    def forward(self, x):
        if not self.cache.any():
            self.cache.copy_(torch.tensor([2.0, 3.0]))
        return x[:, self.used] * self.cache + x[:, : int(self.used.sum())]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))

    def forward(self, x):
        return self.encoder(x, mask=self.mask).mean(1)


SAVED = {
    "len": (linear(lambda x, a: a(x).view(len(x), 3, 1).sum(1)), numbers(3)),
    "chunks of 128 rows": (ghost_batches(128), numbers(3)),
    "a range of slices": (
        linear(lambda x, a: torch.cat([a(x[i : i + 64]) for i in range(0, len(x), 64)])),
        numbers(3),
    ),
    "two halves": (
        linear(lambda x, a: torch.cat([a(x[: len(x) // 2]), a(x[len(x) // 2 :])])),
        numbers(3),
    ),
    "branches and masks on buffers": (ReadsItsBuffers, numbers(3)),
    "one_hot": (lambda: Function(lambda x: functional.one_hot(x, 5).float().sum(1)), classes),
    "bags": (every_bag, classes),
    "an encoder with a fixed mask": (Masked, numbers(3, 4)),
}
SAVED_SLOWLY = {
    "attention, where every size is 4": (
        lambda: Function(
            lambda x, a: a(x, x, x)[0][:, -1], nn.MultiheadAttention(4, 4, batch_first=True)
        ),
        numbers(4, 4),
    ),
    "chunks of 4 rows": (ghost_batches(4), numbers(3)),
    "int, and a state from NumPy": (
        lambda: Function(with_numpy_state, nn.LSTM(3, 4, batch_first=True, bidirectional=True)),
        numbers(5, 3),
    ),
    "an empty tensor, filled in": (linear(filled_in), numbers(3)),
    "group and instance norms": (
        lambda: nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 2)),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm1d(4, affine=True),
            nn.InstanceNorm1d(4, track_running_stats=True),
            nn.Flatten(),
        ),
        numbers(4, 9),
    ),
    "complex numbers on the way": (
        linear(lambda x, a: torch.view_as_complex(torch.stack([x, a(x)], 2)).conj().imag * 2),
        numbers(3),
    ),
}


@pytest.mark.parametrize("name", [*SAVED, *(pytest.param(n, marks=full) for n in SAVED_SLOWLY)])
@torch.no_grad()
def test_a_module_is_saved_as_it_is_written(tmp_path, name):
    make, rows_of = (SAVED | SAVED_SLOWLY)[name]
    module = as_if_trained(make())
    predict = saved(module, rows_of(4), tmp_path)
    for x in map(rows_of, (1, 2, 7, 129, 1000)):
        np.testing.assert_allclose(predict(x), module(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mask_check", [True, pytest.param(False, marks=full)])
@torch.no_grad()
def test_an_encoder_gives_its_own_answer_for_padding_that_the_example_lacks(tmp_path, mask_check):
    def forward(x, encode):
        return encode(x, src_key_padding_mask=(x == 0).all(2)).mean(1)

    module = as_if_trained(Function(forward, encoder(norm=nn.LayerNorm(4), mask_check=mask_check)))
    predict, x = saved(module, torch.randn(4, 5, 4), tmp_path), torch.randn(5, 5, 4)
    x[1, 3:] = x[2, 1:] = x[3, :2] = x[4, 2] = 0  # At the end twice, at the start, in the middle.
    alone = torch.cat([module(row[None]) for row in x])
    np.testing.assert_allclose(predict(x), alone, atol=1e-5)


def checks_its_input(x, a):
    assert (x > -50).all(), "too cold"
    if (x > 50).any():
        raise ValueError(f"too hot: {x.max()}")
    return a(x)


def test_a_modules_own_checks_make_only_their_row_bad(tmp_path):
    module, x = linear(checks_its_input)(), torch.tensor([[0.0, 99, 0], [1, 2, 3], [-99, 0, 0]])
    found = saved(module, torch.zeros(1, 3), tmp_path)(x)
    assert np.isnan(found[[0, 2]]).all()
    np.testing.assert_allclose(found[1], module(x[1]).detach(), atol=1e-6)


def test_a_modules_own_checks_raise_when_it_is_only_compiled():
    run = compile_for_inference(linear(checks_its_input)(), torch.zeros(1, 3))
    assert run(torch.ones(2, 3)).shape == (2, 3)
    for value in (-99.0, 99.0):
        with pytest.raises(RuntimeError, match="own check of its input"):
            run(torch.tensor([[0, 0, 0], [0, value, 0]]))


def test_a_branch_for_negative_indices_makes_their_rows_bad(tmp_path):
    def forward(x):
        return x * 0.0 if (x < 0).any() else x * 2.0

    found = saved(Function(forward), classes(4), tmp_path)(torch.tensor([[1, 2, 3], [1, -1, 3]]))
    np.testing.assert_array_equal(found, [[2, 4, 6], [np.nan] * 3])


class DropoutThenInPlace(nn.Module):
    """In evaluation mode dropout returns its argument, so the ReLU also changes the skip."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Dropout(0.1), nn.ReLU(inplace=True))

    def forward(self, x):
        h = x * 1
        return h + self.branch(h)


@torch.no_grad()
def test_a_write_in_place_after_dropout_reaches_its_argument(tmp_path):
    module, x = DropoutThenInPlace().eval(), torch.tensor([[-2.0, 3.0]])
    assert module(x).tolist() == [[0, 6]]
    assert torch.compile(module, backend="sensorserve")(x).tolist() == [[0, 6]]
    assert compile_for_inference(module, x)(x).tolist() == [[0, 6]]
    assert saved(module, x, tmp_path)(x).tolist() == [[0, 6]]
    torch.export.save(torch.export.export(module, (x.repeat(2, 1),)), tmp_path / "m.pt2")
    assert read_exported(tmp_path / "m.pt2", Interface()).network.run_reference(x).tolist() == [
        [0, 6]
    ]


# Each refusal must name the line that ends with its case's name.
def branch_on_values(x):
    if x.sum() > 0:  # a branch on values
        return x * 2
    return x


def write_through_a_view(x):
    flags = torch.zeros(2)
    flags[:1].copy_(x.sum())
    if flags.any():  # a branch on values that came through a view
        return x * 2
    return x


def large_batches(x):
    x = x.view(len(x), -1)
    if len(x) > 200_000:  # a branch for large batches
        x = x * 2
    return x + 1


def one_batch_size(x):
    rows = int(x.shape[0])
    if rows == 70:  # a branch that no guard records
        x = x * 2
    return x + 1


def one_row(x):
    if len(x) == 1:  # a branch for one row
        return x * 2
    return x + 1


def row_by_row(x):
    return torch.stack([row * 2 for row in x])  # a loop over the rows


def fixed_batch(x):
    return x.view(7, 3) if len(x) == 7 else x.view(4, 3)  # a fixed batch size


def helper(x):
    return x.lgamma()  # an op outside the list


def noisy(x):
    return x + torch.randn_like(x)  # noise


def picked(x):
    y = x.clone()
    y[x > 0] = x[x > 0].sqrt()  # a boolean index
    return y


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)  # state in a buffer
        return x + self.calls


class Remembers(nn.Module):
    level = 0

    def forward(self, x):
        y = x + self.level
        self.level += 1  # state in an attribute
        return y


REFUSED = {
    "a branch on values": (Function(branch_on_values), "Use torch.where"),
    "a branch on values that came through a view": (Function(write_through_a_view), "torch.where"),
    "a branch for large batches": (Function(large_batches), "For 200,001 rows"),
    "a branch that no guard records": (Function(one_batch_size), "For 70 rows"),
    "a branch for one row": (Function(one_row), "For 1 rows"),
    "a loop over the rows": (Function(row_by_row), "no Python loop"),
    "a fixed batch size": (Function(fixed_batch), "rows"),
    "an op outside the list": (Function(lambda x: helper(x) + 1), "register it as a plug-in"),
    "noise": (Function(noisy), "if self.training"),
    "a boolean index": (Function(picked), "masked_fill"),
    "state in a buffer": (Counts(), "in 'calls'"),
    "state in an attribute": (Remembers(), "keeps state"),
}


def line_of(name):
    lines = Path(__file__).read_text().splitlines()
    (number,) = (i for i, line in enumerate(lines, 1) if line.endswith(f"  # {name}"))
    return f"{Path(__file__).name}:{number}, in "


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_what_to_change(tmp_path, capfd, name):
    module, words = REFUSED[name]
    with pytest.raises(SensorserveError, match=re.escape(words)) as refusal:
        sensorserve.save(module, torch.rand(4, 3), name="m", models=tmp_path)
    assert line_of(name) in str(refusal.value)
    assert not capfd.readouterr().err


def test_a_refusal_names_the_layer_if_there_is_no_line(tmp_path):
    module = nn.Sequential(nn.Identity(), nn.Sequential(nn.FractionalMaxPool2d(1, (1, 2))))
    with pytest.raises(SensorserveError, match=r"layer '1\.0', of class FractionalMaxPool2d"):
        sensorserve.save(module, torch.rand(4, 2, 3), name="m", models=tmp_path)


def test_a_refused_file_names_the_line(tmp_path):
    torch.export.save(torch.export.export(Counts(), (torch.rand(4, 3),)), tmp_path / "m.pt2")
    with pytest.raises(ModelFileError, match=line_of("state in a buffer")):
        read_exported(tmp_path / "m.pt2", Interface())


def rare_sum_in_chunks(x):
    return torch.cat([part + (part > 99).sum(0) for part in x.chunk(2)])


def unlike_halves(x):
    return torch.cat([x[: len(x) // 2].clamp(max=99), x[len(x) // 2 :].clamp(max=98)])


@pytest.mark.parametrize("forward", [rare_sum_in_chunks, unlike_halves])
def test_chunks_are_joined_only_if_each_row_is_treated_alike(tmp_path, forward):
    with pytest.raises(SensorserveError, match="depend on each other"):
        sensorserve.save(Function(forward), torch.rand(4, 3), name="m", models=tmp_path)


def test_tracing_leaves_the_users_globals_alone():
    compile_for_inference(Function(lambda x: x.view(len(x), -1)), torch.ones(1, 3))
    assert "len" not in globals()
