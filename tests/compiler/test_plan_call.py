"""A plain call goes straight to the kernel, and any other through the dispatcher."""

import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from sensorserve.compiler.plan_call import PlanCall
from sensorserve.model import SensorRegressor, compile_for_inference
from tests.support.ops import assert_close, same_bits

X = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return SensorRegressor(6, 8, 4, 1, "tanh")


@pytest.fixture(scope="module")
def compiled(model):
    return compile_for_inference(model)


@pytest.fixture
def run(compiled):
    """It has just taken X, and remembers what that was like."""
    compiled(X)
    return compiled


def test_a_call_like_the_last_has_one_python_frame_of_ours(run):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    try:
        run(X)
    finally:
        sys.setprofile(None)
    assert [code.co_name for code in files] == ["__call__", "is_dynamo_compiling"]


def jit_traced(function, example):
    with warnings.catch_warnings(action="ignore"):  # It is deprecated, and warns of each size.
        return torch.jit.trace(function, example, check_trace=False)


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        jit_traced,
        lambda f, x: torch.compile(f, backend="eager", fullgraph=True),
    ],
    ids=["make_fx", "before dispatch", "jit", "Dynamo"],
)
def test_a_trace_records_the_op(run, trace):
    expected = run(X)
    assert same_bits(trace(lambda x: run(x), torch.zeros(3, 6))(X), expected)


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated")
def test_transforms_see_the_op(run):
    assert_close(torch.vmap(run)(X[None])[0], run(X), 1e-6)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, torch.ones_like(X))
        assert run.plan.direct(dual) is None
    taken = []
    torch.vmap(lambda z: taken.append(run.plan.direct(X)) or z)(X)
    assert taken == [None]


UNUSUAL = {
    "columns first": lambda x: x.t().contiguous().t(),
    "part of wider rows": lambda x: torch.cat([x, x], 1)[:, 6:],
    "at an offset": lambda x: torch.cat([x, x])[3:],
    "negated lazily": lambda x: torch._neg_view(-x),
    "a subclass": torch.nn.Parameter,
    "needs gradients": lambda x: x.clone().requires_grad_(),
    "one more dimension": lambda x: x[None],
    "an inference tensor": torch.inference_mode()(torch.clone),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tensor_gets_the_same_bits(run, name):
    expected, x = run(X), UNUSUAL[name](X)
    for _ in range(2):
        assert same_bits((y := run(x)).reshape(3, 4), expected)
        assert not y.requires_grad
    assert same_bits(run(x[:1]).flatten()[:4], expected[0])


def test_a_wrong_tensor_is_refused(run):
    for wrong in X.double(), X[:, :3].clone(), X.to("meta"), X.to_sparse(), X[0, 0]:
        with pytest.raises(RuntimeError):
            run(wrong)


@pytest.mark.parametrize(("row", "result"), [((2, 3), (2, 2)), ((6,), (4, 1)), ((1, 6, 1), (4,))])
def test_rows_and_results_of_any_shape(run, row, result):
    call = PlanCall(run.plan.plan, torch.float32, torch.device("cpu"), row, result)
    x, expected = X.reshape(3, *row), run(X).reshape(3, *result)
    for form in call, pickle.loads(pickle.dumps(call)), make_fx(lambda x: call(x))(x * 0):
        assert same_bits(form(x), expected)
    assert same_bits(call.direct(x[1:]), expected[1:])
    assert call(x[:0]).shape == (0, *result)
    with pytest.raises(RuntimeError, match=r"x must have shape \[rows, .*not \[3, 3, 2\]"):
        call(X.reshape(3, 3, 2))


def test_threads_may_share_it_with_different_layouts(run):
    expected, shapes = run(X), [(3, 6), (1, 3, 6), (3, 1, 6)] * 100
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda shape: run(X.reshape(shape)), shapes)
    assert all(same_bits(y.reshape(3, 4), expected) for y in results)


def test_other_threads_run_during_a_large_call(run):
    """With so long an interval, the other thread can get the GIL only if the call releases it."""
    x, go, ran, interval = torch.ones(200_000, 6), threading.Event(), [], sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        (other := threading.Thread(target=lambda: go.wait() and ran.append(True))).start()
        go.set()
        assert any(run(x) is not None and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_calls_leave_no_references_behind(run):
    x = X.clone()
    before, y = sys.getrefcount(x), run(x)
    assert (sys.getrefcount(x), sys.getrefcount(y)) == (before, 2)
