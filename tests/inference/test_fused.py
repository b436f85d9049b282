"""The one native call, against the same steps in NumPy."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from sensorserve import extension, local
from sensorserve.compiler.graph import Graph, Node
from sensorserve.inference import pipeline
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.inference.loading.verify import WrongAnswerError, verify_fused_call
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import BAD, OUT_OF_RANGE
from sensorserve.inference.scaling import Scaling
from sensorserve.inference.windows import Fleet, Windows
from sensorserve.model.card import Column, ModelCard, TensorSpec
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import Network, measure_shapes

aten = torch.ops.aten
NUMBER = Column(name="a", mean=10, scale=3, min=0, max=20)
INPUTS = [replace(NUMBER, name=name) for name in "abc"]
KIND = Column(name="kind", mean=0, scale=1, type="category", labels=["p", "q", "r"])
OUTPUTS = [Column(name=name, mean=100, scale=5) for name in "yz"]
CARDS = {
    "plain": {},
    "an even width": {"inputs": [*INPUTS, replace(NUMBER, name="d")]},
    "sentinels": {
        "inputs": [*INPUTS[:2], replace(INPUTS[2], missing_values=[1, 25])],
        "missing_values": [-999.9, 0],
    },
    "a category": {"inputs": [*INPUTS[:2], KIND], "missing_values": [1]},
    "a category out": {"outputs": [KIND, OUTPUTS[0]]},
    "NaN for a gap": {"fill_missing": False},
    "running if in range": {"running_when": ["a > -1"]},
    "running in part of the range": {"running_when": ["a > 0.2"]},
}
ODD = {"none": [], "out of range": [-2, 21], "any": [np.nan, np.inf, 1e30, -999.9, 0, 1, 25, 0.5]}


def served(window, **fields):
    """A linear layer on the flattened window. Its first output is the latest row's first input."""
    card = ModelCard(**{"inputs": INPUTS, "outputs": OUTPUTS, "window": window} | fields)
    values, generator = window * len(card.inputs), torch.Generator().manual_seed(0)
    weight = torch.randn(2, values, generator=generator)
    weight[0] = torch.eye(values)[-len(card.inputs)]
    x = Node()
    calls = [Node(aten.reshape.default, (x, [-1, values]), {})] * (window > 1)
    calls.append(Node(aten.linear.default, ([x, *calls][-1], weight, torch.zeros(2)), {}))
    graph, samples = Graph([x], calls, calls[-1:]), torch.zeros(3, window, len(card.inputs))
    measure_shapes(graph, samples := samples.squeeze(1))
    network = Network(graph, samples, torch.zeros(3, 2))
    return compile_model("m", 1, Model(network, card), extension.load("cpu"))


def random_series(generator, card, odd):
    def rows(least):
        shape = generator.integers(least, 9), len(card.inputs)
        values = generator.uniform(0, 20, shape)
        values[:, 0] = np.where(generator.random(shape[0]) < 0.5, 13, values[:, 0])  # Scaled, 1.
        if odd:
            chosen = generator.random(shape) < 0.03
            values[chosen] = generator.choice(odd, chosen.sum())
        if card.inputs[-1].labels:
            values[:, -1] = generator.choice(
                [0, 1, 2] * 20 + [-1, 3, 0.5] * (len(odd) > 2), shape[0]
            )
        return np.asfortranarray(values) if generator.random() < 0.3 else values[::-1]

    count = generator.integers(1, 4)
    return [(rows(0) if generator.random() < 0.8 else None, rows(1)) for _ in range(count)]


def bits(result):
    arrays = result.predictions, result.quality, result.input_flags, result.short
    return [None if array is None else (array.shape, array.tobytes()) for array in arrays]


def compare(model, odd):
    """Returns how many of 60 requests needed no separate steps."""
    fused, generator = model.predictor, np.random.default_rng(0)
    plain, whole = Predictor(model.card, fused.run, Scaling(model.card)), 0
    preprocess, steps = fused.scaling.preprocess, []
    fused.scaling.preprocess = lambda rows: steps.append(rows) or preprocess(rows)
    for i in range(60):
        series = random_series(generator, model.card, odd)
        steps.clear()
        found = fused.predict_series(Fleet.of(series) if i % 2 else series)
        assert bits(found) == bits(plain.predict_series(series))
        whole += not steps
    return whole


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("name", CARDS)
def test_it_gives_numpys_bits_quality_and_flags(name, window):
    verify_fused_call(served(window, **CARDS[name]).predictor)
    counts = {kind: compare(served(window, **CARDS[name]), odd) for kind, odd in ODD.items()}
    assert 0 < counts["any"] < 60
    if "running" in name and window > 1:
        assert 0 < counts["out of range"] < 60
    else:
        assert counts["none"] == counts["out of range"] == 60


def test_an_input_from_the_latest_row_alone_is_flagged_there_alone():
    tensors = [TensorSpec("trend", "float32", [4, 2], 2), TensorSpec("now", "float32", [1], 1)]
    assert compare(served(4, input_tensors=tensors), ODD["out of range"]) == 60
    readings = np.full((9, 3), 10.0)
    readings[3] = 21
    flags = served(4, input_tensors=tensors).predictor(readings).input_flags
    assert (flags == OUT_OF_RANGE).sum(axis=0).tolist() == [4, 4, 1]


def test_a_series_with_gaps_is_not_gathered_in_numpy(monkeypatch):
    predictor, readings = served(4).predictor, np.full((30000, 3), 10.0)
    readings[::7, 1], readings[5] = np.nan, np.nan
    expected = Predictor(predictor.card, predictor.run)(readings)
    monkeypatch.delattr(Windows, "run")
    assert bits(predictor(readings)) == bits(expected)
    assert (expected.quality == BAD).sum() == 4


def test_a_batch_of_requests_of_every_form_is_one_call():
    model, rows = served(4), np.random.default_rng(0).uniform(0, 21, (24, 3))
    requests = [InferenceRequest(rows[3:5], history=rows[:3]), InferenceRequest(rows[5:])]
    for windows in rows[None, :4], rows.reshape(4, 6, 3):
        requests.append(InferenceRequest(rows))
        requests[-1].set_windows(Fleet.of_windows(windows), model.card)
    alone = [pipeline.predict(model, request) for request in requests]
    fused, calls = model.predictor.fused_call, []
    model.predictor.fused_call = lambda series: calls.append(series) or fused(series)
    for count in 3, 4:
        together = pipeline.run_batch(model, requests[:count])
        assert [bits(r)[:2] for r in together] == [bits(r)[:2] for r in alone[:count]]
    assert len(calls) == 2


@pytest.mark.parametrize(
    "series",
    [
        [(None, np.ones((2, 2)))],
        [(np.ones((2, 4)), np.ones((2, 3)))],
        [(None, np.ones((2, 3), np.float32))],
        Fleet(np.ones((2, 3)), np.ones((2, 3)), np.array([[3, 2]])),
        Fleet(np.ones((2, 3)), np.ones((2, 3)), np.array([[2, 1]])),
        Fleet(np.ones((2, 3)), np.ones((2, 3)), np.array([[-1, 2]])),
    ],
    ids=["width", "history's width", "dtype", "too many rows", "too few", "negative"],
)
def test_it_declines_arrays_that_do_not_fit(series):
    assert served(4).predictor.fused_call(series) is None


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("field", ["predictions", "quality", "input_flags"])
def test_the_start_up_check_notices_a_wrong_result(window, field):
    predictor = served(window, running_when=["a > 19"]).predictor

    class Spoilt(type(predictor.fused_call)):
        def __call__(self, series):
            result = super().__call__(series)
            if result and (values := getattr(result, field)) is not None:
                values.view(np.uint8)[-1] ^= 1
            return result

    predictor.fused_call.__class__ = Spoilt
    with pytest.raises(WrongAnswerError, match="fused call differs"):
        verify_fused_call(predictor)


@pytest.mark.parametrize(
    ("window", "rows", "history"),
    [
        *((1, (3,), None), (1, (9, 3), (2, 3))),
        *((4, (9, 3), None), (4, (3,), (2, 3)), (4, (2, 3), (9, 3)), (4, (2, 3), (0, 3))),
        *((4, (1, 4, 3), None), (4, (5, 6, 3), None)),
    ],
    ids=str,
)
def test_load_takes_arrays_straight_to_the_call(monkeypatch, window, rows, history):
    model, generator = local.LoadedModel(served(window)), np.random.default_rng(0)
    rows = generator.uniform(0, 21, rows).astype(np.float32)
    history = history and generator.uniform(0, 21, history)
    expected = model.predict(rows.tolist(), history=None if history is None else history.tolist())
    monkeypatch.delattr(local, "as_batch")
    found = model.predict(rows, history=history)
    assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())
