"""Says which dimensions of its arguments each ATen op works along."""

from collections.abc import Iterable
from typing import Any

import torch

from sensorserve.compiler.graph import Node
from sensorserve.torch_internals import OpOverload, schema_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They give their first argument's values, with the dimensions in other places.
MOVES = _names("alias clone contiguous movedim permute squeeze t transpose unsqueeze")
REDUCTIONS = _names("""
    all amax amin any argmax argmin linalg_vector_norm logsumexp max mean median min prod quantile
    std sum var var_mean _is_all_true _is_any_true
""")
# Elementwise ops that torch does not tag as such.
_ELEMENTWISE = _names("""
    celu complex copy elu fill floor_divide hardshrink hardsigmoid hardswish hardtanh imag isclose
    leaky_relu log_sigmoid masked_fill mish polar real relu6 rsub selu softplus softshrink threshold
    where _to_copy
""")
_ALONG_DIM = REDUCTIONS | _names("""
    cummax cummin cumprod cumsum diagonal diff fft_fft fft_fft2 fft_ifft fft_ifft2 fft_irfft
    fft_irfft2 fft_rfft fft_rfft2 flip glu kthvalue log_softmax logcumsumexp mode nanmedian
    nanquantile roll select_scatter slice_scatter softmax sort topk unfold _log_softmax
""")
_NONE, _LAST, _LAST_TWO = list[int](), [-1], [-2, -1]
# By the argument's name, or else by "". One that is not listed is worked along in every dimension.
_WORKED_ALONG: dict[str, dict[str, list[int]]] = {
    name: dims
    for names, dims in {
        "stack view_as_real prelu": {"": _NONE},
        "sensorserve.tree_ensemble": {"x": _LAST},
        "bucketize": {"self": _NONE},
        "searchsorted": {"self": _NONE, "": _LAST},
        "linear bilinear _cdist_forward mv dot": {"bias": _NONE, "": _LAST},
        "matmul mm bmm": {"self": _LAST, "": [-2]},
        "addmm baddbmm": {"self": _NONE, "mat1": _LAST, "batch1": _LAST, "": [-2]},
        "gru_cell lstm_cell": {"input": _LAST, "hx": _LAST},
        "scaled_dot_product_attention": {"query": _LAST, "attn_mask": _LAST, "": _LAST_TWO},
        "conv1d conv_transpose1d": {"input": _LAST_TWO},
        "conv2d conv_transpose2d": {"input": [-3, -2, -1]},
        "adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d max_pool1d": {"": _LAST},
        "upsample_linear1d upsample_nearest1d": {"": _LAST},
        "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d tril triu": {"": _LAST_TWO},
        "max_pool2d_with_indices upsample_bilinear2d upsample_nearest2d": {"": _LAST_TWO},
    }.items()
    for name in names.split()
}


def short_name(call: Node) -> str:
    """Returns an ATen op's name without its namespace and overload, and any other op's with it."""
    return call.name.removeprefix("aten.")


def named(call: Node) -> dict[str, Any]:
    """Returns every argument of a call to a torch op, by its name."""
    names = (argument.name for argument in schema_of(call.op).arguments)
    return dict(zip(names, call.arguments(), strict=True))


def is_mask(index: Any) -> bool:
    """Returns whether an index tensor picks places by being true there, not by their numbers."""
    return index.dtype in (torch.bool, torch.uint8)


def is_elementwise(call: Node) -> bool:
    """Returns whether each value of the result comes from the same place in the arguments."""
    if not isinstance(call.op, OpOverload):
        return False
    if short_name(call) in ("max", "min"):
        return "other" in named(call)
    return torch.Tag.pointwise in call.op.tags or short_name(call) in _ELEMENTWISE


def named_dims(args: dict[str, Any], rank: int) -> list[int]:
    """Returns the dimensions that the arguments name. To name none is to name them all."""
    given = [args[key] for key in ("dim", "dims", "dimension", "dim1", "dim2") if key in args]
    dims = [dim for each in given for dim in (each if isinstance(each, list | tuple) else [each])]
    return dims if dims and all(type(dim) is int for dim in dims) else list(range(rank))


def worked_along(call: Node, args: dict[str, Any], key: str, rank: int) -> Iterable[int] | None:
    """Returns the dimensions of an argument along which values are combined, moved or numbered.

    Returns None for an op that is not known.
    """
    name, every = short_name(call), range(rank)
    if name in MOVES or is_elementwise(call) or (name, key) == ("select_scatter", "src"):
        return []
    if name in _ALONG_DIM:
        return every if key == "q" else named_dims(args, rank)
    if args.get("is_causal"):
        return _LAST_TWO
    if name in _WORKED_ALONG:
        return _WORKED_ALONG[name].get(key, _WORKED_ALONG[name].get("", every))
    if name in ("pad", "constant_pad_nd"):
        return [-1 - place // 2 for place, size in enumerate(args["pad"]) if size]
    if name.startswith("_native_batch_norm_legit"):  # Instance norm makes the rows its channels.
        return [dim for dim in every if dim != 1] if key == "input" else []
    if name in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
        batch = {"input": 0 if args.get("batch_first") else 1, "hx": 1}.get(key)
        return [dim for dim in every if dim != batch]
    if name in ("layer_norm", "rms_norm"):
        return every[-len(args["normalized_shape"]) :]
    if name in ("convolution", "group_norm", "native_group_norm"):
        return every[1:] if key == "input" else every
    return None


def _einsum_sides(equation: str) -> tuple[str, str]:
    """Returns the operands' letters and the result's, with a dot for an ellipsis."""
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    single = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    return given, result if arrow else "." + "".join(single)


def einsum_letters(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns a letter for each dimension of each operand, and of the result."""
    given, result = _einsum_sides(equation)
    terms = given.split(",")
    counts = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(chr(256 + i) for i in range(max(counts)))  # For the ellipsis.
    terms = [t.replace(".", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True)]
    return terms, result.replace(".", spare)


def einsum_sums(equation: str, operand: int, rank: int) -> list[int]:
    """Returns the dimensions of an operand that einsum sums over."""
    given, result = _einsum_sides(equation)
    term = given.split(",")[operand]
    letters = term.replace(".", "." * (rank - len(term) + 1))
    return [dim for dim, letter in enumerate(letters) if letter not in result]
