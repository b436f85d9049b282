"""Every op under PyTorch's transforms, tracers and exporters, against its plain PyTorch form."""

import io
import re

import pytest
import torch
from torch import func, fx, nn
from torch.autograd import forward_ad
from torch.autograd import functional as autograd_functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from sensorserve import ops
from sensorserve.ops.opinfo import plan_steps, table
from sensorserve.ops.opinfo.info import TOLERANCES, TensorMaker
from tests.support.ops import Calls, assert_close

pytestmark = [
    pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated"),
    pytest.mark.filterwarnings(r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated"),
    pytest.mark.filterwarnings("ignore:You are using the legacy TorchScript-based ONNX export"),
    pytest.mark.filterwarnings("ignore:The feature will be removed:DeprecationWarning"),
    # The ops check their arguments' sizes, and a trace keeps no such check.
    pytest.mark.filterwarnings("ignore:Converting a tensor to a Python boolean"),
]
# The entry `plan` has every step. Those for one step each compare it with a stock layer, which
# PyTorch cannot always transform.
OPS = {name: info for name, info in table.OPS.items() if info not in plan_steps.OP_INFOS}
every_op = pytest.mark.parametrize("info", OPS.values(), ids=OPS)


@pytest.fixture(autouse=True, scope="module")
def without_torchscripts_gpu_fuser():
    """Its fused kernels read memory directly, which the tensors of a transform do not have."""
    before = torch._C._jit_can_fuse_on_gpu()
    torch._C._jit_override_can_fuse_on_gpu(False)
    yield
    torch._C._jit_override_can_fuse_on_gpu(before)


class Call(nn.Module):
    """A sample's call as a function of its differentiable inputs.

    The sine makes the gradient that reaches the op depend on the inputs, and gives a result that
    has a gradient even if the op's was lost.
    """

    def __init__(self, function, sample):
        super().__init__()
        self.function = function
        self.leaves, self.spec = pytree.tree_flatten((sample.args, sample.kwargs))
        self.places = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def forward(self, *inputs):
        leaves = list(self.leaves)
        for i, tensor in enumerate(inputs):
            leaves[self.places[i]] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return (self.function(*args, **kwargs) + inputs[0].sum()).sin()


def case(info, device, index=-1, dtype=torch.float64):
    """Returns our call, the plain one, inputs to trace with, and other inputs to run on."""
    sample, other = (
        list(info.gradient_samples(TensorMaker(device, dtype, seed)))[index] for seed in (0, 1)
    )
    calls = Call(info.function, sample), Call(info.reference, sample)
    return *calls, tuple(info.inputs(sample)), tuple(info.inputs(other))


def total(function):
    return lambda *inputs: function(*inputs).sum()


def all_of(inputs):
    return tuple(range(len(inputs)))


def backward(function, inputs, create_graph=False):
    output = function(*inputs)
    return torch.autograd.grad(output, inputs, output.cos(), create_graph=create_graph)


def leaves(inputs):
    return tuple(tensor.detach().requires_grad_() for tensor in inputs)


def double_backward(function, inputs):
    inputs = leaves(inputs)
    first = backward(function, inputs, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


def vectorized_jacobian_backward(function, inputs):
    inputs = leaves(inputs)
    rows = autograd_functional.jacobian(function, inputs, create_graph=True, vectorize=True)
    return torch.autograd.grad(sum(each.square().sum() for each in rows), inputs)


def dual(function, inputs):
    with forward_ad.dual_level():
        output = function(*[forward_ad.make_dual(tensor, tensor.cos()) for tensor in inputs])
        return forward_ad.unpack_dual(output).tangent


COMPILABLE = {
    "grad": lambda f, xs: func.grad(total(f), all_of(xs))(*xs),
    "vmap": lambda f, xs: func.vmap(f)(*[torch.stack([x, x / 2]) for x in xs]),
    "jvp": lambda f, xs: func.jvp(f, xs, tuple(x.cos() for x in xs)),
    "jacrev": lambda f, xs: func.jacrev(f, all_of(xs))(*xs),
    # torch 2.11 cannot compile it for several inputs at once, whatever the function.
    "jacfwd": lambda f, xs: [func.jacfwd(f, i)(*xs) for i in all_of(xs)],
    "hessian": lambda f, xs: func.hessian(total(f))(*xs),
    "forward_ad": dual,
}
TRANSFORMS = COMPILABLE | {
    "call": lambda f, xs: f(*xs),
    "functionalize": lambda f, xs: func.functionalize(f)(*xs),
    "backward": lambda f, xs: backward(f, leaves(xs)),
    "double_backward": double_backward,
    "vectorized_jacobian": lambda f, xs: autograd_functional.jacobian(f, xs, vectorize=True),
    "vectorized_jacobian_backward": vectorized_jacobian_backward,
}


def assert_same(transform, ours, plain, inputs, name=""):
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has first gradients only.
        expected = pytree.tree_leaves(transform(plain, inputs))
    found = pytree.tree_leaves(ours(inputs))
    # The second derivative of PyTorch's binary_cross_entropy is good to about 1e-10.
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, msg=f"{name}: {{}}".format)


def assert_transforms(function, plain, inputs):
    for name, transform in TRANSFORMS.items():
        assert_same(transform, lambda xs, t=transform: t(function, xs), plain, inputs, name)


def jit_trace(call, inputs):
    torch.jit.save(torch.jit.trace(call, inputs), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "jit_trace": jit_trace,
    "jit_trace_with_gradients": lambda call, xs: jit_trace(call, leaves(xs)),
    "make_fx": lambda call, xs: make_fx(call)(*xs),
    "make_fx_with_gradients": lambda call, xs: make_fx(call)(*leaves(xs)),
    "make_fx_pre_dispatch": lambda call, xs: make_fx(call, pre_dispatch=True)(*xs),
    "export": lambda call, xs: torch.export.export(call, xs).module(),
    "export_strict": lambda call, xs: torch.export.export(call, xs, strict=True).module(),
    "export_decomposed": lambda call, xs: (
        torch.export.export(call, xs).run_decompositions().module()
    ),
}


def combinations(names, for_every_op=(), for_one_op=()):
    """Returns each op with each name. CI runs the chosen ones, and --full runs the rest too."""
    return [
        pytest.param(
            info,
            name,
            id=f"{info.name}-{name}",
            marks=[]
            if name in for_every_op or (name in for_one_op and info.name == "linear_act")
            else pytest.mark.full,
        )
        for info in OPS.values()
        for name in names
    ]


@every_op
def test_eager_transforms(info, device):
    for index in (0, -1):
        ours, plain, inputs, _ = case(info, device, index)
        assert_transforms(ours, plain, inputs)


@pytest.mark.parametrize(
    ("info", "name"), combinations(COMPILABLE, (), ["grad", "vmap", "jvp", "jacfwd"])
)
def test_compiled_transforms(info, name, device):
    torch.compiler.reset()
    ours, plain, inputs, _ = case(info, device)
    transform = COMPILABLE[name]
    compiled = torch.compile(lambda xs: transform(ours, xs), backend="aot_eager", fullgraph=True)
    assert_same(transform, compiled, plain, inputs)


@pytest.mark.parametrize(("info", "name"), combinations(TRACERS, ["make_fx"], TRACERS))
def test_a_traced_graph_runs_the_kernels_and_can_be_transformed(info, name, device):
    torch.compiler.reset()
    ours, plain, example, inputs = case(info, device)
    graph = TRACERS[name](ours, example)
    with Calls() as calls:
        graph(*inputs)
    assert calls.seen
    assert_transforms(graph, plain, inputs)


@pytest.mark.parametrize(("info", "name"), combinations(COMPILABLE, (), ["forward_ad"]))
def test_compiled_transforms_of_a_traced_graph(info, name, device):
    torch.compiler.reset()
    ours, plain, example, inputs = case(info, device)
    transform, graph = COMPILABLE[name], make_fx(ours)(*example)
    compiled = torch.compile(lambda xs: transform(graph, xs), backend="aot_eager", fullgraph=True)
    assert_same(transform, compiled, plain, inputs)


@every_op
def test_a_traced_backward_pass_can_be_differentiated(info, device):
    def gradients(call):
        return lambda *xs: torch.cat([each.flatten() for each in backward(call, xs, call is plain)])

    ours, plain, example, inputs = case(info, device)
    # make_fx detaches a saved result, such as that of softmax, for PyTorch's own ops too.
    attached = {torch.ops.aten.detach.default: lambda x: x}
    graph, transform = make_fx(gradients(ours), attached)(*leaves(example)), TRANSFORMS["backward"]
    assert_same(transform, lambda xs: transform(graph, xs), gradients(plain), inputs)


@every_op
def test_symbolic_trace_keeps_the_gradient_or_refuses(info, device):
    ours, plain, _, inputs = case(info, device)
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = [fx.Proxy(graph.placeholder(f"x{i}"), tracer) for i in all_of(inputs)]
    try:
        graph.output(ours(*proxies).node)
    except (fx.proxy.TraceError, RuntimeError) as error:  # The op branches on a shape.
        assert re.search("control flow|cannot be iterated|'len' is not", str(error))  # noqa: PT017
    else:
        assert_transforms(fx.GraphModule(ours, graph), plain, inputs)


@pytest.mark.parametrize(
    ("info", "name"),
    combinations(["torchscript", "dynamo", "exported"], ["torchscript"]),
)
def test_onnx_export(info, name, tmp_path):
    import onnxruntime  # Not at the top: a GPU host runs the other tests without it.

    if (info.name, name) == ("plan", "exported"):
        pytest.skip("torch.export loses a constant that an op makes while it is decomposed")
    ours, plain, example, inputs = case(info, "cpu", dtype=torch.float32)
    model = torch.export.export(ours.eval(), example) if name == "exported" else ours.eval()
    torch.onnx.export(model, example, tmp_path / "op.onnx", dynamo=name != "torchscript")
    session = onnxruntime.InferenceSession(tmp_path / "op.onnx")
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    (found,) = session.run(None, feed)
    assert_close(torch.from_numpy(found), plain(*inputs), TOLERANCES[torch.float32])


@pytest.mark.full
def test_inductor_compiles_a_jvp(device):
    torch.compiler.reset()
    x = torch.tensor([0.0, 1.0], device=device)
    compiled = torch.compile(lambda x: func.jvp(ops.silu, (x,), (x + 1,)), fullgraph=True)
    torch.testing.assert_close(compiled(x), func.jvp(nn.functional.silu, (x,), (x + 1,)))
