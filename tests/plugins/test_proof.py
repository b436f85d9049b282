"""A plug-in's op is served only if it matches an independent reference where it is called."""

import contextlib
import itertools
import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import sensorserve
from sensorserve.convert.from_module import Interface
from sensorserve.convert.from_pt2 import read_exported
from sensorserve.convert.onnx.to_onnx import to_onnx
from sensorserve.diagnostics.checks import check_forward
from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.device import cpu_kernels
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.autotune import Autotuner
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.loading.verify import WrongAnswerError, verify
from sensorserve.model.format.file import read_model
from sensorserve.model.format.network import Network
from sensorserve.ops import register
from sensorserve.ops.plugin_reference import PluginError
from sensorserve.ops.plugins import REGISTERED
from sensorserve.registry.version_loader import VersionLoader, VersionState
from tests.support.modules import Function

NUMBERS = itertools.count()
X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
WRONG, UNCHECKED = "differs from its reference", "cannot be checked.*sensorserve.ops.register"


@pytest.fixture(autouse=True)
def _forget_plug_ins():
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


class Net(nn.Module):
    """Gives `body` five features, from a layer that is fused into a row program."""

    def __init__(self, body):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.layer, self.body = nn.Linear(3, 5), body

    def forward(self, x):
        return self.body(self.layer(x))


def custom_op(schema, right, wrong=None):
    """Returns a real op, and its switch: it computes `wrong` for as long as `fault.on` is set."""
    fault = SimpleNamespace(on=False)

    def kernel(*args, **kwargs):
        return (wrong if fault.on else right)(*args, **kwargs)

    name = f"proof::op{next(NUMBERS)}"
    op = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    op.register_fake(right)
    return op, fault


def plug_in(function, reference, *scalars, name="op", tensors=1):
    def samples(make):
        return [(*(make(7, 4) for _ in range(tensors)), *scalars)]

    register(name, function, reference=reference, samples=samples, differentiable=0)


def huber(x, delta=1.0):
    return torch.where(x.abs() <= delta, x * x / 2, delta * (x.abs() - delta / 2))


def huber_for_one(x, delta=1.0):
    return torch.where(x.abs() <= delta, x * x / 2, x.abs() - delta / 2)


def huber_op(arguments="float delta"):
    return custom_op(f"(Tensor x, {arguments}) -> Tensor", huber, huber_for_one)


def summed():
    op, fault = huber_op()

    def loss(x, delta):
        return op(x, delta).sum(-1)

    plug_in(loss, lambda x, delta: huber(x, delta).sum(-1), 1.0)
    return lambda h: loss(h, 0.25), fault


def summed_then_scaled():
    op, fault = huber_op()

    def loss(x, y, delta=1.0, *, weight=1.0):
        return op((x - y).reshape(-1), delta).view(x.shape).sum(-1).sqrt() * weight

    def plain(x, y, delta=1.0, *, weight=1.0):
        return huber(x - y, delta).sum(-1).sqrt() * weight

    plug_in(loss, plain, tensors=2)
    target = torch.linspace(0, 1, 5)
    return lambda h: loss(h.tanh(), target, 0.25, weight=3.0).relu(), fault


def default_argument():
    op, fault = huber_op("float delta=1.0")
    plug_in(op, huber)
    return lambda h: op(h) + op(h, 0.25), fault


def keyword_argument():
    op, fault = huber_op("*, float delta=1.0")
    plug_in(op, huber)
    return lambda h: op(h, delta=0.25), fault


def arguments_in_another_order():
    op, fault = custom_op(
        "(Tensor x, float delta, float shift) -> Tensor",
        lambda x, delta, shift: huber(x, delta) + shift,
        lambda x, delta, shift: huber_for_one(x, delta) + shift,
    )
    plug_in(lambda x, s, d: op(x, d, s), lambda x, s, d: huber(x, d) + s, 1.0, 1.0)
    return lambda h: op(h, 0.25, 2.0), fault


def called_twice_by_its_function():
    op, fault = huber_op()

    def twice(x, delta):
        return op(op(x, delta) + 1, delta)

    plug_in(twice, lambda x, delta: huber(huber(x, delta) + 1, delta), 1.0)
    return lambda h: twice(h, 0.25), fault


def hidden_by(hide):
    def case():
        op, fault = huber_op()
        plug_in(op, huber, 1.0)
        return lambda h: hide(h, op(h, 0.25)), fault

    return case


def on_constants():
    op, fault = huber_op()
    plug_in(op, huber, 1.0)
    weight = torch.linspace(-2, 2, 10).reshape(2, 5)
    return lambda h: nn.functional.linear(h, op(weight, 0.25)) + op(weight[:, 0], 0.25), fault


def wrong_when(condition, call=lambda op, h: op(h)):
    def case():
        schema = "(Tensor x) -> Tensor"
        op, fault = custom_op(schema, lambda x: x.sin(), lambda x: x.sin() + condition(x))
        plug_in(op, torch.sin)
        return lambda h: h + 1e-9 * call(op, h).sum(-1, keepdim=True), fault

    return case


def one_argument_op(right, wrong):
    """Its fault shows at the model's width, and not at the samples'."""
    schema = "(Tensor x) -> Tensor"
    return custom_op(schema, right, lambda x: (wrong if x.shape[1] == 5 else right)(x))


def tiny_results():
    op, fault = one_argument_op(lambda x: x * 1e-7, lambda x: x * 1.1e-7)
    plug_in(op, lambda x: x * 1e-7)
    return lambda h: h + op(h), fault


def two_results():
    return custom_op(
        "(Tensor x, float delta) -> (Tensor, Tensor)",
        lambda x, delta: (x.sin(), huber(x, delta)),
        lambda x, delta: (x.sin(), huber_for_one(x, delta)),
    )


def a_name_for_each_result():
    op, fault = two_results()
    plug_in(lambda x, d: op(x, d)[0], lambda x, d: x.sin(), 1.0, name="first")
    plug_in(lambda x, d: op(x, d)[1], huber, 1.0, name="second")
    return lambda h: torch.mul(*op(h, 0.25)), fault


def a_second_name_that_fits():
    op, fault = huber_op()
    plug_in(lambda x: op(x, 1.0), huber, name="fixed")
    plug_in(op, huber, 1.0, name="free")
    return lambda h: op(h, 0.25), fault


def whole_numbers():
    def count(x, start):
        return (x > 0).sum(-1) + start

    schema = "(Tensor x, int start) -> Tensor"
    op, fault = custom_op(schema, count, lambda x, start: count(x, start) + (start > 0))
    plug_in(op, count, 0)
    return lambda h: h + 1e-9 * op(h, 20_000_000)[:, None], fault


def then_nan_to_num():
    op, fault = one_argument_op(torch.log, torch.log2)
    plug_in(lambda x: op(x).nan_to_num(), lambda x: x.log().nan_to_num())
    return lambda h: op(h).nan_to_num().tanh(), fault


SERVED = {
    "summed": summed,
    "summed then scaled": summed_then_scaled,
    "default argument": default_argument,
    "keyword argument": keyword_argument,
    "arguments in another order": arguments_in_another_order,
    "called twice by its function": called_twice_by_its_function,
    "then nan_to_num": then_nan_to_num,
    "small weight": hidden_by(lambda h, y: h + 1e-7 * y),
    "saturation": hidden_by(lambda h, y: h + (y + 20).tanh()),
    "argmax": hidden_by(lambda h, y: y.argmax(-1)),
    "constants": on_constants,
    "strides": wrong_when(lambda x: not x.is_contiguous(), lambda op, h: op(h[:, ::2])),
    "large batch": wrong_when(lambda x: len(x) > 1000),
    "tiny results": tiny_results,
    "a name for each result": a_name_for_each_result,
    "a second name that fits": a_second_name_that_fits,
    "whole numbers": whole_numbers,
}


def cases(table, *quick):
    assert set(quick) <= table.keys()
    return [pytest.param(name, marks=[pytest.mark.full] * (name not in quick)) for name in table]


QUICK = "summed then scaled", "keyword argument", "small weight", "constants", "whole numbers"


@pytest.mark.parametrize("case", cases(SERVED, *QUICK, "strides", "a name for each result"))
def test_a_right_op_is_served_and_one_wrong_for_the_model_alone_is_not(case, tmp_path):
    body, fault = SERVED[case]()
    sensorserve.save(module := Net(body), X, "m", tmp_path)
    found = sensorserve.load("m", models=tmp_path).predict(X.numpy())
    np.testing.assert_allclose(found, module(X).detach().reshape(8, -1), atol=1e-5)
    fault.on = True
    with pytest.raises(SensorserveError, match=WRONG):
        sensorserve.load("m", models=tmp_path)


def test_a_wrong_op_is_neither_saved_nor_imported_nor_logged_as_matching(tmp_path, caplog):
    body, fault = summed()
    path = sensorserve.save(module := Net(body), X, "m", tmp_path)
    fault.on = True
    assert check_forward(REGISTERED["op"].info, "cpu").passed
    with pytest.raises(SensorserveError, match=rf"op\(Tensor\[\d+, 5\], 0.25\) {WRONG} on cpu"):
        sensorserve.save(module, X, "other", tmp_path)
    program = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(SensorserveError, match=WRONG):
        read_exported(tmp_path / "m.pt2", Interface())
    loader = VersionLoader(cpu_kernels(), Autotuner())
    with caplog.at_level(logging.INFO):
        state = loader.load("m", 1, path, VersionState(None, None))
    assert (state.model, WRONG in state.problem) == (None, True)
    assert not loader.wrong  # That would stop the other models too.
    assert "matches float64" not in caplog.text


def terms_of_a_sum():
    """Its errors cancel in the sum, which is all that the reference knows."""
    op, _ = custom_op("(Tensor x) -> Tensor", lambda x: x.sin().flip(-1))
    plug_in(lambda x: op(x).sum(-1), lambda x: x.sin().sum(-1))
    return lambda h: (y := op(h)).sum(-1) + y[:, 0]


def before_a_relu():
    op, _ = huber_op()
    plug_in(lambda x, d: op(x, d).relu(), lambda x, d: huber(x, d).relu(), 1.0)
    return lambda h: op(h, 0.25)


def a_fixed_scalar():
    op, _ = huber_op()
    plug_in(lambda x: op(x, 1.0), huber)
    return lambda h: op(h, 0.25)


def a_result_with_no_reference():
    op, _ = two_results()
    plug_in(lambda x, d: op(x, d)[0], lambda x, d: x.sin(), 1.0)
    return lambda h: torch.mul(*op(h, 0.25))


def an_index_within_the_function():
    """The guard against an index out of range reads the op's own result."""
    op, _ = custom_op("(Tensor x) -> Tensor", lambda x: x.argmax(-1, keepdim=True))
    plug_in(lambda x: x.gather(1, op(x)), lambda x: x.amax(1, keepdim=True))
    return lambda h: h.gather(1, op(h))


def one_maximum_for_all_rows():
    def softmax(x):
        powers = (x - x.max()).exp()
        return powers / powers.sum(-1, keepdim=True)

    op, _ = custom_op("(Tensor x) -> Tensor", softmax)
    plug_in(op, lambda x: x.softmax(-1))
    return lambda h: op(h)


def only_nan():
    op, _ = custom_op("(Tensor x) -> Tensor", lambda x: x.log())
    plug_in(op, torch.log)
    return lambda h: h + op(-1 - h.abs()).nan_to_num()


def with_reference(make):
    def case():
        op, _ = huber_op("float delta=1.0")
        plug_in(op, make(op))
        return lambda h: op(h, 0.25)

    return case


def quietly(op):
    def reference(x, delta=1.0):
        with contextlib.suppress(Exception):
            return op(x, delta)
        return huber(x, delta)

    return reference


def through_another_op(_):
    other, _ = huber_op()
    plug_in(other, huber, 1.0, name="other")
    return lambda x, delta=1.0: other(x, delta)


def through_numpy(_):
    return lambda x, delta=1.0: huber(torch.from_numpy(x.numpy()), delta)


CALLS_IT = "calls proof.op.*proves nothing"
REFUSED = {
    "terms of a sum": (terms_of_a_sum, UNCHECKED),
    "before a relu": (before_a_relu, UNCHECKED),
    "a fixed scalar": (a_fixed_scalar, rf"\(Tensor\[rows, 5\], 0.25\) {UNCHECKED} the op itself"),
    "a result with no reference": (a_result_with_no_reference, "a function for each result"),
    "an index within the function": (an_index_within_the_function, UNCHECKED),
    "one maximum for all rows": (one_maximum_for_all_rows, "mixes the rows"),
    "only NaN": (only_nan, "only NaN"),
    "itself": (with_reference(lambda op: op), "is the registered function itself"),
    "wrapped": (with_reference(lambda op: lambda *a: op(*a) + 0), CALLS_IT),
    "for float32": (
        with_reference(lambda op: lambda x, d=1.0: (op if x.itemsize == 4 else huber)(x, d)),
        CALLS_IT,
    ),
    "for the model's scalar": (
        with_reference(lambda op: lambda x, d=1.0: (huber if d == 1 else op)(x, d)),
        CALLS_IT,
    ),
    "quietly": (with_reference(quietly), CALLS_IT),
    "another op": (with_reference(through_another_op), CALLS_IT),
    "NumPy": (with_reference(through_numpy), "outside PyTorch"),
    "too few parameters": (with_reference(lambda _: lambda x: huber(x)), "reference that takes"),
    "another shape": (with_reference(lambda _: lambda x, d=1.0: x[:, :1]), r"gives \(Tensor"),
    "another answer in float64": (
        with_reference(lambda _: lambda x, d=1.0: huber(x, d) * x.itemsize / 4),
        "between float32 and float64",
    ),
}


@pytest.mark.parametrize("case", cases(REFUSED, "terms of a sum", "a fixed scalar", "for float32"))
def test_a_model_that_cannot_be_checked_is_refused(case, tmp_path):
    make, words = REFUSED[case]
    with pytest.raises(SensorserveError, match=words):
        sensorserve.save(Net(make()), X, "m", tmp_path)


def test_a_saved_model_is_refused_once_its_op_is_registered_otherwise(tmp_path):
    op, _ = huber_op()
    plug_in(op, huber, 1.0)
    sensorserve.save(Net(lambda h: op(h, 0.25)), X, "m", tmp_path)
    plug_in(lambda x: op(x, 1.0), huber)
    with pytest.raises(SensorserveError, match=UNCHECKED):
        sensorserve.load("m", models=tmp_path)
    plug_in(op, huber, 1.0)
    plug_in(lambda x: op(x, 1.0), torch.sin, name="second")
    with pytest.raises(SensorserveError, match=r"op failed its forward check \(as second"):
        sensorserve.load("m", models=tmp_path)


def test_samples_may_hold_nan_and_an_op_must_treat_it_as_its_reference_does(tmp_path):
    schema = "(Tensor x) -> Tensor"
    op, fault = custom_op(schema, lambda x: x.sin(), lambda x: x.sin().nan_to_num())
    plug_in(op, torch.sin)
    path = sensorserve.save(Net(lambda h: op(h).nan_to_num()), X, "m", tmp_path)
    saved = read_model(path).network
    x = saved.inputs.clone()
    x[::2, 0] = math.nan
    network = Network(saved.reference, x, saved.run_reference(x))
    assert verify(network, CpuRunner(network.graph)) < 1e-5
    fault.on = True
    with pytest.raises(PluginError, match="it gives 0 for nan"):
        verify(network, CpuRunner(network.graph))


def test_the_op_is_checked_on_the_device_that_the_runner_calls_it_on(tmp_path):
    op, _ = huber_op()
    plug_in(op, huber, 1.0)
    module = type("Huber", (nn.Module,), {"forward": lambda _, x: op(x, 0.25)})()
    network = read_model(sensorserve.save(module, X, "m", tmp_path)).network
    with pytest.raises(PluginError, match="fails on meta"):  # Which has no values to compare.
        verify(network, lambda x: op(torch.from_numpy(x).to("meta"), 0.25))


def test_an_op_with_steps_is_not_refused_on_a_steps_edge(tmp_path):
    op, _ = custom_op("(Tensor x) -> Tensor", lambda x: (x * 10).floor())
    plug_in(op, lambda x: (x * 10).floor())
    module = type("Steps", (nn.Module,), {"forward": lambda _, x: op(x) / 7})()
    x = torch.tensor([[0.7, 0.33]])
    assert not torch.equal(op(x).double(), op(x.double()))
    assert sensorserve.save(module, x, "m", tmp_path).exists()


@pytest.mark.parametrize(
    ("reference", "sample", "words"),
    [
        (lambda op: torch.log, lambda make: make(0, 3), "nothing was compared"),
        (lambda op: torch.log, lambda make: -make(4, 3).abs(), "nothing was compared"),
        (lambda op: op, lambda make: make(4, 3).abs(), "proves nothing"),
        (lambda op: lambda x: op(x), lambda make: make(4, 3).abs(), "proves nothing"),
    ],
    ids=["empty", "all NaN", "itself", "wrapped"],
)
def test_the_forward_check_fails_if_it_could_not_have(reference, sample, words):
    op, _ = custom_op("(Tensor x) -> Tensor", lambda x: x.log())
    register("op", op, reference=reference(op), samples=lambda make: [(sample(make),)])
    check = check_forward(REGISTERED["op"].info, "cpu")
    assert (check.passed, check.max_error, words in check.reason) == (False, None, True)


def test_the_forward_check_takes_whole_numbers_exactly():
    def shifted(x):
        return x.argmax(-1) + 20_000_000

    op, fault = custom_op("(Tensor x) -> Tensor", shifted, lambda x: shifted(x) + 1)
    plug_in(op, shifted)
    assert check_forward(REGISTERED["op"].info, "cpu").passed
    fault.on = True
    assert not check_forward(REGISTERED["op"].info, "cpu").passed


def test_a_reference_may_not_call_a_composite_op():
    library = torch.library.Library("proof_composite", "DEF")
    library.define("sine(Tensor x) -> Tensor")
    library.impl("sine", torch.sin, "CompositeImplicitAutograd")
    plug_in(torch.ops.proof_composite.sine, lambda x: torch.ops.proof_composite.sine(x))
    assert "proves nothing" in check_forward(REGISTERED["op"].info, "cpu").reason


@pytest.mark.full
def test_onnx_export_uses_the_reference_with_the_models_scalar(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    body, _ = keyword_argument()
    stored = read_model(sensorserve.save(module := Net(body), X, "m", tmp_path))
    content = to_onnx(stored, compile_and_check("m", 1, stored).predictor)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"features": X.numpy()})
    np.testing.assert_allclose(found, module(X).detach(), atol=1e-5)


def test_a_typed_model_with_gaps_a_near_tie_and_large_whole_numbers(tmp_path):
    op, fault = huber_op()
    plug_in(op, huber, 1.0)

    def forward(_, x, serial):
        loss = op(x, 0.25).nan_to_num()
        return (loss + torch.tensor([0, 0, 1e-10])).argmax(1), serial + 2, loss[:, 0] * 1e-6

    x, serials = X.clone(), 20_000_001 + torch.arange(8)[:, None]
    x[0], x[1, 1] = torch.tensor([1.0, 0, 1]), math.nan
    module = type("Typed", (nn.Module,), {"forward": forward})()
    path = sensorserve.save(module, (x, serials), "m", tmp_path, fill_missing=False)
    network = read_model(path).network
    assert (network.inputs.dtype, network.inputs.isnan().any()) == (torch.float64, True)
    assert (network.outputs[0, 0], network.run_in_float64(network.inputs)[0, 0]) == (0, 2)
    run = CpuRunner(network.graph)
    assert verify(network, run) < 1e-6
    with pytest.raises(WrongAnswerError, match="output 2 is 20000004, and should be 20000003"):
        verify(network, lambda rows: run(rows) + np.array([0, 1, 0]))
    with pytest.raises(WrongAnswerError, match="of its largest output"):
        verify(network, lambda rows: run(rows) * [1, 1, 1.001])
    fault.on = True
    with pytest.raises(PluginError, match=WRONG):
        verify(network, run)


def test_an_op_that_is_wrong_only_at_zero_is_refused(tmp_path):
    op, fault = custom_op("(Tensor x) -> Tensor", torch.sign, lambda x: (x.sign() - 0.5).sign())
    fault.on = True
    plug_in(op, torch.sign)
    with pytest.raises(SensorserveError, match="it gives -1 for 0"):
        sensorserve.save(Function(lambda x: op(x)), X, "m", tmp_path)
