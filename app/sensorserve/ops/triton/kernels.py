"""The Triton kernels. ACTIVATION is a position in ops.activations.ACTIVATIONS, or -1 for none."""

import triton
import triton.language as tl


@triton.jit
def _activate(x: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == 0:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == 1:
        # exp(x) - 1 would lose the digits of a small x, so its series takes over there.
        low = tl.where(x < 0, x, 0.0)
        near = tl.maximum(low, -0.25)
        series = near * (
            1 + near / 2 * (1 + near / 3 * (1 + near / 4 * (1 + near / 5 * (1 + near / 6))))
        )
        x = tl.where(x < 0, alpha * tl.where(low > -0.25, series, tl.exp(low) - 1), x)
    elif ACTIVATION == 2:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == 3:
        x = tl.sigmoid(x)
    elif ACTIVATION == 4:
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == 5:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == 6:
        x = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return x


@triton.jit
def activation_kernel(
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the activation to one block of x."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < count, other=0).to(tl.float32)
    tl.store(y + offsets, _activate(values, alpha, ACTIVATION), mask=offsets < count)


@triton.jit
def activation_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    x_grad: tl.tensor,
    count: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes one block of the gradient of ReLU, ELU or SiLU."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slope = tl.load(grad + offsets, mask=offsets < count, other=0).to(tl.float32)
    values = tl.load(x + offsets, mask=offsets < count, other=0).to(tl.float32)
    if ACTIVATION == 0:
        slope = tl.where(values <= 0, 0.0, slope)
    elif ACTIVATION == 1:
        negative = tl.where(values > 0, 0.0, values)
        slope = tl.where(values > 0, slope, slope * alpha * tl.exp(negative))
    else:
        sigmoid = tl.sigmoid(values)
        slope = slope * sigmoid * (1 + values * (1 - sigmoid))
    tl.store(x_grad + offsets, slope, mask=offsets < count)


@triton.jit
def linear_kernel(
    x: tl.tensor,  # [rows, inputs], any strides
    weight: tl.tensor,  # [outputs, inputs], any strides
    bias: tl.tensor,  # [outputs]
    y: tl.tensor,  # [rows, outputs]
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    weight_row: tl.tensor,
    weight_column: tl.tensor,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of y. 16-bit inputs use tensor cores; float32 is not rounded to TF32."""
    across = tl.cdiv(outputs, TILE)
    i = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)
    j = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), dtype=tl.float32)
    for first in range(0, inputs, DEPTH):
        k = first + tl.arange(0, DEPTH).to(tl.int64)
        in_x = (i[:, None] < rows) & (k[None, :] < inputs)
        in_weight = (k[:, None] < inputs) & (j[None, :] < outputs)
        left = tl.load(x + i[:, None] * x_row + k[None, :] * x_column, mask=in_x, other=0)
        offsets = k[:, None] * weight_column + j[None, :] * weight_row
        right = tl.load(weight + offsets, mask=in_weight, other=0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if HAS_BIAS:
        sums += tl.load(bias + j, mask=j < outputs, other=0).to(tl.float32)[None, :]
    in_y = (i[:, None] < rows) & (j[None, :] < outputs)
    tl.store(y + i[:, None] * outputs + j[None, :], _activate(sums, 1.0, ACTIVATION), mask=in_y)


@triton.jit
def _layer(
    x: tl.tensor, constants: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    j = tl.arange(0, OUTPUTS)[None, :]
    weight = tl.load(constants + tl.arange(0, INPUTS)[:, None] * OUTPUTS + j)
    return tl.dot(x, weight, input_precision="tf32x3") + tl.load(constants + INPUTS * OUTPUTS + j)


@triton.jit(do_not_specialize=["rows"])  # Else a new batch size could compile it anew.
def mlp_kernel(
    x: tl.tensor,  # [rows, X_WIDTH], of which the first INPUTS count
    constants: tl.tensor,  # See FusedMlp.
    y: tl.tensor,  # [rows, OUTPUTS]
    rows: tl.tensor,
    X_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST: tl.constexpr,  # These three are padded widths.
    HIDDEN: tl.constexpr,
    LAST: tl.constexpr,
    LAYERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Takes one block of rows through every layer."""
    i = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    k = tl.arange(0, FIRST)[None, :]
    values = tl.load(x + i * X_WIDTH + k, mask=(i < rows) & (k < INPUTS), other=0)
    hidden = _activate(_layer(values, constants, FIRST, HIDDEN), 1.0, ACTIVATION)
    constants += (FIRST + 1) * HIDDEN
    for _ in tl.static_range(LAYERS - 2):
        hidden = _activate(_layer(hidden, constants, HIDDEN, HIDDEN), 1.0, ACTIVATION)
        constants += (HIDDEN + 1) * HIDDEN
    j = tl.arange(0, LAST)[None, :]
    result = _layer(hidden, constants, HIDDEN, LAST)
    tl.store(y + i * OUTPUTS + j, result, mask=(i < rows) & (j < OUTPUTS))
