"""Rules for the ops that take each value by itself."""

from functools import partial, reduce
from typing import Any, Literal

import torch
from onnx import TensorProto
from torch import Tensor

from sensorserve.convert.onnx.rules.table import Context, rule
from sensorserve.convert.onnx.rules.text import Text
from sensorserve.convert.onnx.rules.values import (
    DTYPES,
    Computed,
    Value,
    aten,
    call,
    cast,
    elementwise,
    listed,
    require,
)

_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish Log Log1p Mish
    Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh
"""
_OPS = {name: getattr(aten, name.lower()).default for name in _SAME_NAME.split()} | {
    "Not": aten.logical_not.default,
    "Add": aten.add.Tensor,
    "Sub": aten.sub.Tensor,
    "Mul": aten.mul.Tensor,
    "And": aten.logical_and.default,
    "Or": aten.logical_or.default,
    "Xor": aten.logical_xor.default,
    "Less": aten.lt.Tensor,
    "LessOrEqual": aten.le.Tensor,
    "Greater": aten.gt.Tensor,
    "GreaterOrEqual": aten.ge.Tensor,
}
_FOLDS = {"Max": aten.maximum.default, "Min": aten.minimum.default}


@rule(" ".join(_OPS))
def _plain(c: Context, *inputs: Value) -> Any:
    return elementwise(_OPS[c.op], *inputs)


@rule("Max Min Sum Mean")
def _of_several(c: Context, *inputs: Value) -> Any:
    y = reduce(partial(elementwise, _FOLDS.get(c.op, aten.add.Tensor)), inputs)
    return call(aten.div.Tensor, y, len(inputs)) if c.op == "Mean" else y


@rule("Div")
def _divide(c: Context, a: Value, b: Value) -> Any:
    if a.dtype.is_floating_point:
        return elementwise(aten.div.Tensor, a, b)
    return elementwise(aten.div.Tensor_mode, a, b, rounding_mode="trunc")


@rule("Mod")
def _remainder(c: Context, a: Value, b: Value, *, fmod: int = 0) -> Any:
    return elementwise(aten.fmod.Tensor if fmod else aten.remainder.Tensor, a, b)


@rule("Pow")
def _power(c: Context, x: Value, exponent: Value) -> Any:
    if isinstance(exponent, Tensor) and exponent.numel() == 1 and exponent.ndim <= x.ndim:
        return cast(call(aten.pow.Tensor_Scalar, x, exponent.item()), x.dtype)
    return cast(elementwise(aten.pow.Tensor_Tensor, x, exponent), x.dtype)


@rule("IsNaN")
def _is_nan(c: Context, x: Value) -> Any:
    c.mark(x, "gaps")
    return call(aten.isnan.default, x)


@rule("IsInf")
def _is_infinite(
    c: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Any:
    if detect_negative and detect_positive:
        return call(aten.isinf.default, x)
    wanted = torch.inf if detect_positive else -torch.inf if detect_negative else torch.nan
    return call(aten.eq.Scalar, x, wanted)


@rule("Equal", text="reads")
def _equal(c: Context, a: Any, b: Any) -> Any:
    if isinstance(a, Text):
        a, b = _comparable(c, a, b)
    elif a is b:  # `x != x` is a test for NaN.
        c.mark(a, "gaps")
    return elementwise(aten.eq.Tensor, *(x.codes if isinstance(x, Text) else x for x in (a, b)))


@rule("Where", text="reads")
def _where(c: Context, condition: Value, a: Any, b: Any) -> Any:
    if not isinstance(a, Text):
        return elementwise(aten.where.self, condition, a, b)
    a, b = _comparable(c, a, b)
    codes = elementwise(aten.where.self, condition, a.codes, b.codes)
    return Text(codes, a.vocabulary.expand(codes.shape))


def _comparable(c: Context, a: Text, b: Text) -> tuple[Text, Text]:
    """Returns both with the same vocabularies. One of them must be a constant."""
    if isinstance(b.codes, Computed) and not isinstance(a.codes, Computed):
        return _comparable(c, b, a)[::-1]
    vocabularies = c.findings.vocabularies
    texts = vocabularies.texts(b).ravel().tolist()
    require(len(set(texts)) == 1, "several different constant texts")
    codes = vocabularies.codes_of(a, texts[:1])[..., 0]
    codes, numbers, _ = torch.broadcast_tensors(codes, a.vocabulary, b.vocabulary)
    return a, Text(codes, numbers)


@rule("Cast", text="reads")
def _cast(c: Context, x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    require(isinstance(x, Text) == (to == TensorProto.STRING), "a cast between text and numbers")
    return x if isinstance(x, Text) else cast(x, DTYPES[to])


@rule("CastLike")
def _cast_like(c: Context, x: Value, like: Value, *, saturate: int = 1) -> Any:
    return cast(x, like.dtype)


@rule("Clip")
def _clip(c: Context, x: Any, min: Any = None, max: Any = None) -> Any:
    if isinstance(min, Computed) or isinstance(max, Computed):
        x = x if min is None else elementwise(aten.maximum.default, x, min)
        return x if max is None else elementwise(aten.minimum.default, x, max)
    limits = [None if limit is None else listed(limit, "limit")[0] for limit in (min, max)]
    return x if limits == [None, None] else call(aten.clamp.default, x, *limits)


@rule("Dropout")
def _dropout(
    c: Context, x: Value, ratio: Any = None, training: Any = None, *, seed: int = 0
) -> Any:
    require(not any(listed(training, "training_mode")), "`training_mode` = true")
    return x, torch.ones((), dtype=torch.bool).expand(x.shape)


@rule("Gelu")
def _gelu(c: Context, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return call(aten.gelu.default, x, approximate=approximate)


@rule("Elu")
def _elu(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return call(aten.elu.default, x, alpha)


@rule("Celu")
def _celu(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return call(aten.celu.default, x, alpha)


@rule("Selu")
def _selu(c: Context, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return call(aten.elu.default, x, alpha, gamma)


@rule("LeakyRelu")
def _leaky_relu(c: Context, x: Value, *, alpha: float = 0.01) -> Any:
    return call(aten.leaky_relu.default, x, alpha)


@rule("PRelu")
def _prelu(c: Context, x: Value, slope: Value) -> Any:
    scaled = elementwise(aten.mul.Tensor, x, slope)
    return elementwise(aten.where.self, call(aten.lt.Scalar, x, 0), scaled, x)


@rule("ThresholdedRelu")
def _thresholded_relu(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return call(aten.where.self, call(aten.gt.Scalar, x, alpha), x, torch.zeros((), dtype=x.dtype))


@rule("HardSigmoid")
def _hard_sigmoid(c: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    line = call(aten.add.Tensor, call(aten.mul.Tensor, x, alpha), beta)
    return call(aten.clamp.default, line, 0.0, 1.0)


@rule("Softsign")
def _softsign(c: Context, x: Value) -> Any:
    return call(aten.div.Tensor, x, call(aten.add.Tensor, call(aten.abs.default, x), 1.0))


@rule("Swish")
def _swish(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    if alpha == 1:
        return call(aten.silu.default, x)
    return call(aten.mul.Tensor, x, call(aten.sigmoid.default, call(aten.mul.Tensor, x, alpha)))
