"""The Triton back end: interpreted on a CPU, run on a GPU, and compiled for sm_90 anywhere."""

import importlib.util
import re
import sys

import pytest

from sensorserve import ops
from sensorserve.ops.activations import NAMES
from tests.support.needs import ROOT, missing
from tests.support.server import run


@pytest.fixture
def triton(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if not importlib.util.find_spec("triton"):
        missing("triton is not installed")
    return importlib.import_module("triton")


def test_the_triton_ops_are_right(triton, device):
    env = {"TRITON_INTERPRET": int(device == "cpu")}
    done = run(sys.executable, "-m", "tests.ops.triton_checks", device, env=env, cwd=ROOT)
    assert done.stdout.split() == ["relu", "elu", "silu", "linear_act", "mlp"]


def ptx_for_sm90(triton, kernel, dtype, constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def kind(name):
        if name in ("x", "y", "grad", "x_grad", "weight", "bias", "constants"):
            return f"*{dtype}"
        return "constexpr" if name in constants else "fp32" if name == "alpha" else "i32"

    source = ASTSource(kernel, {name: kind(name) for name in kernel.arg_names}, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


@pytest.mark.parametrize(
    ("code", "dtype"), [(0, "fp32"), pytest.param(1, "fp16", marks=pytest.mark.full), (2, "bf16")]
)
def test_the_kernels_compile_for_sm90(triton, code, dtype):
    from sensorserve.ops.triton import functions, kernels

    for kernel in (kernels.activation_kernel, kernels.activation_backward_kernel):
        for each in range(len(NAMES)):
            constants = {"ACTIVATION": each, "BLOCK": functions.BLOCK}
            assert ".target sm_90" in ptx_for_sm90(triton, kernel, dtype, constants)
    constants = {
        "HAS_BIAS": True,
        "ACTIVATION": code,
        "TILE": functions.TILE,
        "DEPTH": functions.DEPTH,
    }
    ptx = ptx_for_sm90(triton, kernels.linear_kernel, dtype, constants)
    assert ("mma" in ptx) == (dtype != "fp32")  # Tensor cores, but never TF32.


@pytest.mark.parametrize(
    ("hidden", "activation"), [(64, 1), pytest.param(128, 5, marks=pytest.mark.full)]
)
def test_the_fused_mlp_compiles_for_the_tensor_cores_of_sm90(triton, hidden, activation):
    from sensorserve.ops.triton import kernels, mlp

    shape = 9, 9, 2, 16, hidden, 16, 4, activation, mlp.ROWS
    constants = dict(zip(kernels.mlp_kernel.arg_names[4:], shape, strict=True))
    assert re.search(
        r"mma\S*\.tf32\.tf32", ptx_for_sm90(triton, kernels.mlp_kernel, "fp32", constants)
    )


def test_triton_is_optional():
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; from sensorserve import ops\n"
        "print(ops.relu(torch.ones(1)).item())\n"
        "with ops.use_backend('triton'): pass"
    )
    done = run(sys.executable, "-c", code, check=False)
    assert done.stdout == "1.0\n"
    assert "ImportError: The Triton back end needs the triton package" in done.stderr


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="'native' or 'triton'"), ops.use_backend("cutlass"):
        pass
