"""The ops that a model file may call.

Each only computes its result from its arguments: none is random, writes to a tensor, reads a file
or depends on strides. A name may be added, but never taken away.
"""

import operator
from collections.abc import Callable
from typing import Any

from sensorserve.ops.trees.op import TREE_ENSEMBLE
from sensorserve.torch_internals import OpOverload, has_dispatcher_kernel, schema_of

_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip complex conj_physical copysign
    cos cosh digamma div elu eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod
    frac ge gelu glu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf isnan
    isneginf isposinf le leaky_relu lerp log log10 log1p log2 log_sigmoid logaddexp logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mul nan_to_num ne
    neg polar pow prelu reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid sign silu sin
    sinh softplus softshrink sqrt square sub tan tanh threshold trunc where _to_copy
"""
_REDUCTIONS = """
    all amax amin any argmax argmin cummax cummin cumprod cumsum diff kthvalue linalg_vector_norm
    log_softmax logcumsumexp logsumexp max mean median min mode nanmedian nanquantile prod quantile
    softmax sort std sum topk var var_mean _log_softmax
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d addmm avg_pool1d
    avg_pool2d baddbmm bilinear bmm conv1d conv2d conv_transpose1d conv_transpose2d convolution dot
    einsum embedding fft_fft fft_fft2 fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2
    group_norm gru gru_cell layer_norm linear lstm lstm_cell matmul max_pool1d max_pool2d
    max_pool2d_with_indices mm mv native_group_norm rms_norm rnn_relu rnn_tanh
    scaled_dot_product_attention upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d _cdist_forward _native_batch_norm_legit _native_batch_norm_legit_no_training
"""
_SHAPES = """
    alias bucketize cat clone concat concatenate constant_pad_nd contiguous copy diagonal expand
    expand_as flatten flip gather imag index index_put index_select movedim narrow pad permute real
    repeat repeat_interleave reshape roll scatter scatter_add searchsorted select select_scatter
    slice slice_scatter squeeze stack t transpose tril triu unflatten unfold unsqueeze view_as_real
"""
# Their results hold none of their argument's values.
_FACTORIES = """
    arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like scalar_tensor
    sym_numel sym_size zeros zeros_like
"""

ATEN = frozenset(f"{_ELEMENTWISE} {_REDUCTIONS} {_LAYERS} {_SHAPES} {_FACTORIES}".split())
FACTORIES = frozenset(f"aten.{name}" for name in _FACTORIES.split())
# For sizes, and for picking one of a call's results.
PYTHON: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "getitem")
}


def is_allowed(op: object) -> bool:
    """Returns whether a model file may call this op without a plug-in."""
    if not isinstance(op, OpOverload):
        return op in PYTHON.values()
    if op is TREE_ENSEMBLE:
        return True
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or name not in ATEN or schema_of(op).is_mutable:
        return False
    # Some names are also those of TorchScript's own functions, on lists and strings.
    return name.startswith("sym_") or bool(has_dispatcher_kernel(op.name()))
