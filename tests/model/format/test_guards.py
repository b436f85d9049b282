"""A bad index or a failed assertion spoils only its own row."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sensorserve
from sensorserve.compiler.passes.guards import guard_indices
from sensorserve.compiler.runtime.compiled import Compiled, Interpreter
from sensorserve.convert.from_module import Interface
from sensorserve.convert.from_pt2 import read_exported
from sensorserve.convert.onnx.to_onnx import to_onnx
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.pipeline import run_batch
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import BAD, GOOD
from sensorserve.model.format.file import encode_model, read_model
from sensorserve.model.format.graph_json import decode_graph, encode_graph, parse_graph
from sensorserve.model.format.network import measure_shapes
from sensorserve.model.format.row_independence import with_rows_apart
from sensorserve.ops.plugins import REGISTERED, register
from sensorserve.registry.open import open_model
from sensorserve.torch_internals import TorchDispatchMode
from tests.support.graphs import unguarded_graphs
from tests.support.modules import Function
from tests.support.needs import ROOT

aten = torch.ops.aten
TABLE = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
LAYERS = nn.ModuleDict({"codes": nn.Embedding(5, 2), "bags": nn.EmbeddingBag(5, 2)}).eval()
LAYERS.codes.weight.data = (TABLE * 64).round() / 64  # Their sums are exact in any order.
# Each column of [rows, 3, 2] holds 1, 2, 3 or 4, which every case takes.
VALID = torch.randint(1, 5, (6, 3, 2), generator=torch.Generator().manual_seed(0)).float()
UNCASTABLE = math.nan, math.inf, -math.inf, 1e30, -1e19
FROM_ZERO, FROM_END = (5, -1, *UNCASTABLE), (5, -6, *UNCASTABLE)


def wide(x):
    return x[:, 0, :1] * torch.arange(5.0)


def last(x):
    return x[:, -1, 1].long()


def written(x, _):
    y = wide(x)
    y[torch.arange(x.shape[0]), last(x)] = 7.0
    return y


def assigned(x, _):
    codes = torch.zeros(x.shape[0], 2, dtype=torch.long)
    codes[:, 1] = x[:, -1, 1]
    return TABLE[codes].flatten(1)


# Each reads x[:, -1, 1], and comes with the values there that it cannot take.
LOOKUPS = {
    "embedding": (lambda x, layers: layers.codes(last(x)), FROM_ZERO),
    "columns of one cast": (
        lambda x, layers: sum(layers.codes(column) for column in x[:, -1].long().unbind(1)),
        FROM_ZERO,
    ),
    "rows merged with the window": (
        lambda x, layers: layers.codes(x.long().flatten()).reshape(-1, 12),
        FROM_ZERO,
    ),
    "window-major": (
        lambda x, layers: layers.codes(x.transpose(0, 1).flatten().long()).view(3, -1, 4).sum(0),
        FROM_ZERO,
    ),
    "rows last": (lambda x, layers: layers.codes(x.permute(1, 2, 0).long()).sum((0, 1)), FROM_ZERO),
    "int32": (lambda x, layers: layers.codes(x[:, -1, 1].int()), (2**32 + 1024, *FROM_ZERO)),
    "a shifted index": (lambda x, layers: layers.codes(last(x) - 1), (0, 6, *UNCASTABLE)),
    "index": (lambda x, _: TABLE[last(x)], FROM_END),
    "index_select": (lambda x, _: TABLE.T.index_select(1, last(x)).T, FROM_ZERO),
    "gather": (lambda x, _: wide(x).gather(1, last(x)[:, None]), FROM_ZERO),
    "scatter": (lambda x, _: wide(x).scatter(1, last(x)[:, None], 7.0), FROM_ZERO),
    "scatter_add": (lambda x, _: wide(x).scatter_add(1, x[:, -1].long(), x[:, 0]), FROM_ZERO),
    "a cast by assignment": (assigned, FROM_END),
    "a squeeze": (
        lambda x, layers: layers.codes(x[:, -1:].squeeze().long()).view(-1, 4),
        FROM_ZERO,
    ),
    "index_put": (written, FROM_END),
    "a clamp after the cast": (lambda x, _: TABLE[last(x).clamp(0, 4)], UNCASTABLE),
    "a clamp before the cast": (lambda x, _: TABLE[x[:, -1, 1].clamp(0, 4).long()], [math.nan]),
    "floor division": (lambda x, _: (x[:, 0].long() // last(x)[:, None]).float(), (0, 0.5, -0.5)),
    "remainder": (lambda x, _: (x[:, 0].long() % last(x)[:, None]).float(), [0]),
    "the lowest number over -1": (
        lambda x, _: (
            (x[:, -1].long() * 2**60).div(-(x[:, 0] > 0).long(), rounding_mode="trunc").float()
        ),
        [-8],
    ),
}
CERTAIN = {
    "argmax": lambda x, _: TABLE[wide(x).argmax(1)],
    "argsort": lambda x, _: wide(x).gather(1, wide(x).argsort(1)),
    "topk": lambda x, _: TABLE[wide(x).topk(2).indices].flatten(1),
    "bucketize": lambda x, _: TABLE[torch.bucketize(x[:, 0, 0], torch.arange(4.0))],
    "comparisons": lambda x, _: TABLE[(x[:, 0] > 2).sum(1) + 2 * (x[:, 1, 0] > 2).long()],
    "remainder and clamp": lambda x, _: TABLE[
        x.flatten(1).argmax(1) % 5 - (x > 1).sum((1, 2)).clamp(0, 3)
    ],
    "arange and a constant": lambda x, _: x[torch.arange(x.shape[0]), 1][:, torch.tensor([1, 0])],
    "clamped numbers": lambda x, _: TABLE[x[:, 0, 0].nan_to_num().clamp(0, 4).long()],
}


def asserting(check):
    def function(x, _):
        check(x)
        return x[:, 0] * 2

    return function


holds = torch._assert_async
ASSERTING = {  # Each holds for VALID, and fails for a row with -9 in x[:, -1, 1].
    "all": asserting(lambda x: holds((x > 0).all(), "positive")),
    "min": asserting(lambda x: holds(x.min() >= 0, "positive")),
    "not any": asserting(lambda x: holds(~(x < 0).any(), "positive")),
    "a conjunction": asserting(lambda x: holds((x.max() < 5) & (x[:, -1].min() > 0), "in range")),
    "a count": asserting(lambda x: holds((x < 0).sum() == 0, "positive")),
    "a sum that others would hide": asserting(lambda x: holds(x[:, -1].sum() > 0, "positive")),
    "by column": asserting(lambda x: holds((x.flatten(0, 1).min(0).values > 0).all(), "positive")),
    "rows merged": asserting(lambda x: holds((x.transpose(0, 1).flatten() > 0).all(), "positive")),
    "against its own mean": asserting(lambda x: holds((x - x.mean() > -4).all(), "no outlier")),
    "torch._check": asserting(lambda x: torch._check(x.min().item() > 0)),
    "torch._check_tensor_all": asserting(lambda x: torch._check_tensor_all(x > 0)),
}
OTHERS = {
    "handles NaN": lambda x, _: TABLE[x[:, 0, 0].long().where(~x[:, 0, 0].isnan(), 0)],
    "sorted rows": asserting(lambda x: holds((x.sort(0).values[0] > 0).all(), "positive")),
}


@pytest.fixture(scope="module")
def graphs():
    lookups = {name: function for name, (function, _) in LOOKUPS.items()}
    # A graph with an item() is exported twice, so these stay apart from the rest.
    checks = {name: function for name, function in ASSERTING.items() if "_check" in name}
    others = {name: function for name, function in ASSERTING.items() if name not in checks}
    graphs = unguarded_graphs(lookups | CERTAIN | others | OTHERS, VALID, LAYERS)
    return graphs | unguarded_graphs(checks, VALID, LAYERS)


class StrictKernels(TorchDispatchMode):
    """Counts the calls that a GPU would answer in another way than the CPU, or would die of."""

    def __init__(self):
        super().__init__()
        self.undefined = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        dtype = (kwargs or {}).get("dtype")
        if op is aten._to_copy.default and dtype in (torch.int32, torch.int64):
            self.undefined += not (args[0].double().abs() <= torch.iinfo(dtype).max).all()
        if op is aten.copy.default and args[0].dtype == torch.int64:
            self.undefined += not (args[1].abs() < 2.0**63).all()
        return op(*args, **kwargs or {})  # The CPU's kernels raise for an index out of range.


def stored(graph):
    text, tensors = encode_graph(graph)
    read = decode_graph(parse_graph(text), tensors)
    measure_shapes(read, VALID)
    return read


def assert_only_that_row_is_nan(graph, function, value):
    for row in (0, 4):
        x = VALID.clone()
        x[row, -1, 1] = value
        expected = function(VALID, LAYERS).detach().to(graph.outputs[0].dtype)
        expected[row] = math.nan
        for run in (lambda x: Interpreter(graph)(x)[0], Compiled(graph)):
            with StrictKernels() as kernels:
                torch.testing.assert_close(run(x), expected, rtol=0, atol=0, equal_nan=True)
                assert run(x[row : row + 1]).isnan().all()
            assert not kernels.undefined


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_value_that_an_op_cannot_take_never_reaches_it(graphs, name):
    (function, values), graph = LOOKUPS[name], stored(with_rows_apart(graphs[name]))
    for value in values:
        assert_only_that_row_is_nan(graph, function, value)
    assert guard_indices(graph) is graph


def test_the_strict_kernels_notice_an_unguarded_graph(graphs):
    run = Interpreter(graphs["a clamp after the cast"])
    with StrictKernels() as kernels:
        run(VALID * math.nan)
    assert kernels.undefined
    with StrictKernels(), pytest.raises(IndexError):
        Interpreter(graphs["embedding"])(VALID + 1)


@pytest.mark.parametrize(("name", "edges"), [("embedding", [-0.99, 4.99]), ("index", [-5.99, -1])])
def test_an_index_at_the_edge_is_valid(graphs, name, edges):
    x = torch.tensor(edges)[:, None, None].expand(2, 3, 2)
    (y,) = Interpreter(with_rows_apart(graphs[name]))(x)
    assert torch.equal(y, LOOKUPS[name][0](x, LAYERS))


def test_a_nan_whose_cast_the_module_replaces_is_valid(graphs):
    x = VALID.clone()
    x[1, 0, 0], x[2, 0, 0] = math.nan, math.inf
    graph = stored(with_rows_apart(graphs["handles NaN"]))
    (y,) = Interpreter(graph)(x)
    assert torch.equal(y[1], TABLE[0])
    assert y.isnan().any(1).nonzero().tolist() == [[2]]
    assert guard_indices(graph) is graph


@pytest.mark.parametrize("name", CERTAIN)
def test_an_index_that_cannot_be_wrong_has_no_guard(graphs, name):
    assert with_rows_apart(graphs[name]) is graphs[name]


def test_a_lookup_takes_five_more_calls(graphs):
    plain = graphs["embedding"]
    assert len(with_rows_apart(plain).calls) == len(plain.calls) + 5


@pytest.mark.parametrize("name", ASSERTING)
def test_an_assertion_holds_for_each_row_by_itself(graphs, name):
    graph = stored(with_rows_apart(graphs[name]))
    assert_only_that_row_is_nan(graph, ASSERTING[name], -9)


def test_an_assertion_that_cannot_be_made_for_each_row_is_refused(graphs):
    with pytest.raises(ValueError, match=rf"assertion \(at {__file__}.*cannot be checked for each"):
        with_rows_apart(graphs["sorted rows"])


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.bags, self.out = nn.Embedding(5, 2), nn.EmbeddingBag(5, 2), nn.Linear(8, 2)

    def forward(self, x):
        torch._assert_async((x[:, 0] >= 0).all())
        codes = x[:, 1:].long()
        parts = self.codes(codes[:, 0]), functional.one_hot(codes[:, 1], 3), self.bags(codes[:, 2:])
        return self.out(torch.cat([x[:, :1], *parts], 1))


ROWS = torch.tensor(
    [
        [0.5, 4, 2, 0, 4],
        [0.5, 5, 2, 0, 4],
        [0.5, -1, 2, 0, 4],
        [0.5, 4, 3, 0, 4],
        [0.5, 4, 2, 0, 5],
        [-0.5, 4, 2, 0, 4],
        [1.5, 0, 0, 1, 2],
    ]
)


def saved(module, folder):
    return sensorserve.save(module, ROWS[[0, -1]], "m", folder)


def imported(module, folder):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (ROWS[[0, -1]],), dynamic_shapes=shapes)
    torch.export.save(program, folder / "m.pt2")
    (folder / "m").write_bytes(encode_model(read_exported(folder / "m.pt2", Interface())))
    return folder / "m"


@pytest.mark.parametrize("write", [saved, pytest.param(imported, marks=pytest.mark.full)])
def test_only_the_rows_at_fault_are_bad(tmp_path, write):
    module = Lookups().eval()
    predictor = compile_and_check("m", 1, read_model(write(module, tmp_path))).predictor
    result = predictor(ROWS.double().numpy())
    assert result.quality.tolist() == [GOOD, *[BAD] * 5, GOOD]
    expected = module(ROWS[[0, -1]]).detach()
    np.testing.assert_allclose(result.predictions[[0, -1]], expected, atol=1e-6)


@pytest.mark.full
def test_onnx_gives_nan_for_the_rows_at_fault(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = read_model(saved(Lookups().eval(), tmp_path))
    session = onnxruntime.InferenceSession(
        to_onnx(model, compile_and_check("m", 1, model).predictor)
    )
    (y,) = session.run(None, {"features": ROWS.numpy()})
    assert np.isnan(y).all(1).tolist() == [False, *[True] * 5, False]


def test_a_released_file_gains_its_guards_once(tmp_path):
    """fed73d2 saved the file, and gave these answers for the first and the last row."""
    model = read_model(ROOT / "tests/fixtures/model-format-2-embedding.safetensors")
    readings = np.array([[0.5, 4], [0.5, 5], [0.5, -1], [1.5, 0]])
    result = compile_and_check("m", 1, model).predictor(readings)
    assert result.quality.tolist() == [GOOD, BAD, BAD, GOOD]
    np.testing.assert_allclose(result.predictions[[0, -1], 0], [0.23998468, 1.5202497], rtol=1e-6)
    (tmp_path / "again").write_bytes(encode_model(model))
    again = read_model(tmp_path / "again")
    assert encode_graph(again.network.reference)[0] == encode_graph(model.network.reference)[0]


def test_readings_that_a_plug_in_refuses_fail_only_their_own_request(tmp_path, monkeypatch):
    @torch.library.custom_op("guards_test::choosy", mutates_args=())
    def choosy(x: torch.Tensor) -> torch.Tensor:
        if (x == 777).any():
            raise RuntimeError("not 777")
        return 2 * x

    choosy.register_fake(torch.empty_like)
    monkeypatch.setitem(REGISTERED, "choosy", SimpleNamespace(package="tests", torch_ops=set()))
    register("choosy", choosy, reference=lambda x: 2 * x, samples=lambda make: [(make(7, 5),)])
    sensorserve.save(Function(lambda x: choosy(x)), torch.ones(2, 1), "m", tmp_path)
    requests = [InferenceRequest(np.array([[value]])) for value in (1.0, 777.0)]
    served, refused = run_batch(open_model(tmp_path, "m", None), requests)
    assert served.predictions.tolist() == [[2]]
    assert "refuses these readings: not 777" in str(refused)
